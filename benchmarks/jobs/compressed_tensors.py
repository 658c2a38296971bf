from dataclasses import replace

from ..harness import Input, Job, Peer

PRESETS = {"fp8": "FP8_DYNAMIC", "w4a16": "W4A16"}


def peer(scheme: str) -> Peer:
    arguments = f'*sys.argv[1:], scheme="{PRESETS[scheme]}", ignore=["lm_head", "model.embed_tokens"], device="cpu"'
    code = f"import sys, llmcompressor; llmcompressor.model_free_ptq({arguments})"
    return Peer("llm-compressor 0.15.0", ("llmcompressor==0.15.0",), f"-c '{code}' {{input}} {{output}}")


def job(scheme: str, shape: str = "1b", size: str = "2.3 GB", options: str = "") -> Job:
    command = f"ckpt quantize {{input}} {{output}} --scheme {scheme} {options}"
    return Job(f"{scheme}, {size}", Input("benchmarks.inputs:huggingface", (shape,)), command)


JOBS = [
    *(replace(job(scheme), peer=peer(scheme), must_be=8, headline=scheme.upper()) for scheme in PRESETS),
    *(replace(job(scheme, "4b", "8.4 GB"), peer=peer(scheme), must_be=2) for scheme in PRESETS),
    *map(job, ("fp8-block", "w8a8", "w8a16")),
    job("fp8", "moe", "10,000 expert tensors, 2.1 GB"),
    job("fp8", "embedding", "one 2.1 GB embedding"),
    job("w4a16", "experts", "46,000 expert tensors to 44 shards, 1.7 GB", "--max-shard-size 10MB"),
]
