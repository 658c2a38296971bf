from ..harness import Input, Job, Peer

PRESETS = {"fp8": "FP8_DYNAMIC", "fp8-block": "FP8_BLOCK", "w8a8": "W8A8", "w8a16": "W8A16", "w4a16": "W4A16"}
TARGETS = {"fp8": 8, "w4a16": 8}


def peer(preset: str) -> Peer:
    arguments = f'*sys.argv[1:], scheme="{preset}", ignore=["lm_head", "model.embed_tokens"], device="cpu"'
    code = f"import sys, llmcompressor; llmcompressor.model_free_ptq({arguments})"
    return Peer("llm-compressor 0.15.0", ("llmcompressor==0.15.0",), f"-c '{code}' {{input}} {{output}}")


JOBS = [
    Job(
        f"{scheme}, 2.3 GB",
        Input("benchmarks.inputs:huggingface", ("1b",)),
        f"ckpt quantize {{input}} {{output}} --scheme {scheme}",
        peer(preset) if scheme in TARGETS else None,
        must_be=TARGETS.get(scheme, 1),
        headline=scheme.upper() if scheme in TARGETS else None,
    )
    for scheme, preset in PRESETS.items()
]
