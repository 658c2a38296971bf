"""Formats with one file for each rank."""

from ..harness import Input, Job, Peer

ZERO_TO_FP32 = Peer(
    "zero_to_fp32, DeepSpeed 0.20.4",
    ("deepspeed==0.20.4", "huggingface_hub", "safetensors"),
    "-m deepspeed.utils.zero_to_fp32 {input}/checkpoint {output} --safe_serialization",
)

JOBS = [
    Job(
        "deepspeed ZeRO-3, 8 ranks, 4.7 GB of 14 GB",
        Input("benchmarks.rank_inputs:zero3", ("1b", 8)),
        "ckpt consolidate {input}/checkpoint {output}",
        ZERO_TO_FP32,
        must_be=3,
        headline="ZeRO-3 (float32)",
        within_cp=1.25,
        copy="cp -r {input}/weights {output}",
    ),
    Job(
        "dtensor (verl), 16 ranks, 2.3 GB",
        Input("benchmarks.rank_inputs:verl", ("1b", 16)),
        "ckpt consolidate {input} {output}",
        within_cp=1.25,
    ),
]
