from dataclasses import replace

from ..harness import Input, Job, Peer

MODEL = Input("benchmarks.gguf_files:with_sentencepiece", ("1b",))
LARGE_VOCABULARY = Input("benchmarks.gguf_files:with_large_vocabulary", ("embedding",))
DTYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}


def job(kind: str) -> Job:
    command = f"ckpt quantize {{input}} {{output}} --scheme {kind}"
    if kind in DTYPES:
        command = f"ckpt consolidate {{input}} {{output}} --format gguf --dtype {DTYPES[kind]}"
    return Job(f"gguf {kind}, 2.3 GB", MODEL, command, check="benchmarks.gguf_files:same_model")


def peer(kind: str) -> Peer:
    return Peer("convert_hf_to_gguf.py", (), f"benchmarks/peers/run_convert_hf_to_gguf.py {{input}} {{output}} {kind}")


# The converter has no q4_0, and does not round latent weights as BitNet does, so its ternary files are not comparable.
JOBS = [
    replace(job("q8_0"), peer=peer("q8_0"), must_be=6, headline="GGUF Q8_0"),
    replace(job("q8_0"), name="gguf q8_0, 8.4 GB", input=Input(MODEL.function, ("4b",)), peer=peer("q8_0"), must_be=2),
    replace(job("f16"), peer=peer("f16")),
    *map(job, ("bf16", "f32", "q4_0", "tq1_0", "tq2_0")),
    replace(job("q8_0"), name="gguf q8_0, 152,000 tokens, 2.3 GB", input=LARGE_VOCABULARY),
]
