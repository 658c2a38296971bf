"""Shapes that stress the core rather than a format."""

from ..harness import Input, Job

COMMAND = "ckpt consolidate {input} {output}"
MODEL = "benchmarks.inputs:huggingface"

JOBS = [
    Job("plain, one 2.1 GB embedding", Input(MODEL, ("embedding",)), COMMAND, within_cp=1.25),
    Job("plain, 10,000 expert tensors, 2.1 GB", Input(MODEL, ("moe",)), COMMAND, within_cp=1.25),
    Job(
        "plain, float32 to bfloat16, 4.7 GB", Input(MODEL, ("1b", "float32")), f"{COMMAND} --dtype bf16", within_cp=1.25
    ),
    Job("plain, transposed storage, 2.3 GB", Input("benchmarks.inputs:transposed", ("1b",)), COMMAND),
    Job("plain, transposed storage, 8.4 GB", Input("benchmarks.inputs:transposed", ("4b",)), COMMAND),
]
