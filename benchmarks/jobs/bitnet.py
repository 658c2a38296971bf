from ..harness import Input, Job, Peer

COMMAND = "ckpt quantize {input} {output} --scheme bitnet"


def peer(function: str) -> Peer:
    code = f"import sys, onebitllms; onebitllms.{function}(*sys.argv[1:])"
    return Peer("onebitllms 0.0.4", ("onebitllms==0.0.4", "triton", "accelerate"), f"-c '{code}' {{input}} {{output}}")


def model(shape: str) -> Input:
    return Input("benchmarks.inputs:huggingface", (shape,))


JOBS = [
    Job("bitnet, 2.3 GB", model("1b"), COMMAND, peer("quantize_to_1bit"), must_be=8, headline="BitNet"),
    Job("bitnet-bf16, 2.3 GB", model("1b"), f"{COMMAND}-bf16", peer("convert_to_bf16")),
    Job("bitnet, 8.4 GB", model("4b"), COMMAND, peer("quantize_to_1bit"), must_be=2),
    Job("bitnet from neuron TP 8, 2.3 GB", Input("benchmarks.inputs:neuron", ("1b", 8)), COMMAND),
    Job("bitnet from transposed storage, 8.4 GB", Input("benchmarks.inputs:transposed", ("4b",)), COMMAND),
]
