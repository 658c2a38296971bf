"""Formats with one file for each rank."""

from dataclasses import replace

from ..harness import Input, Job, Peer

ZERO_TO_FP32 = Peer(
    "zero_to_fp32, DeepSpeed 0.20.4",
    ("deepspeed==0.20.4", "huggingface_hub", "safetensors"),
    "-m deepspeed.utils.zero_to_fp32 {input}/checkpoint {output} --safe_serialization",
)


def zero3(size: str, shape: str, must_be: float, *, with_moments: bool) -> Job:
    source = Input("benchmarks.rank_inputs:zero3", (shape, 8, with_moments))
    command, copy = "ckpt consolidate {input}/checkpoint {output}", "cp -r {input}/weights {output}"
    name = f"deepspeed ZeRO-3, 8 ranks, {size}"
    return Job(name, source, command, ZERO_TO_FP32, must_be=must_be, within_cp=1.25, copy=copy)


JOBS = [
    replace(zero3("4.7 GB of 14 GB", "1b", 3, with_moments=True), headline="ZeRO-3 (float32)"),
    zero3("8.6 GB", "2b", 2, with_moments=False),
    Job(
        "dtensor (verl), 16 ranks, 2.3 GB",
        Input("benchmarks.rank_inputs:verl", ("1b", 16)),
        "ckpt consolidate {input} {output}",
        within_cp=1.25,
    ),
]
