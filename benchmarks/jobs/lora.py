from dataclasses import replace

from ..harness import Input, Job, Peer

COMMAND = "ckpt consolidate {input}/adapter {output} --merge-lora --base-model {input}/base"
PEER = Peer("peft", (), "benchmarks/peers/run_peft.py {input}/base {input}/adapter {output}")


def job(name: str, shape: str, rank: int, dora: bool) -> Job:
    source = Input("benchmarks.lora:adapted", (shape, rank, dora))
    copy, check = "cp -r {input}/base {output}", "benchmarks.lora:same_but_for_rounding"
    return Job(name, source, COMMAND, PEER, must_be=3, copy=copy, check=check)


JOBS = [
    replace(job("lora merge, rank 16, 2.3 GB", "1b", 16, dora=False), headline="LoRA merge"),
    replace(job("lora merge, rank 16, 8.4 GB", "4b", 16, dora=False), must_be=2),
    job("lora merge, DoRA rank 128, 2.3 GB", "1b", 128, dora=True),
]
