from dataclasses import replace

from ..harness import Input, Job, Peer

PEER = Peer(
    "optimum-neuron 0.4.5",
    ("optimum-neuron==0.4.5", "peft==0.17.0", "accelerate==1.8.1"),
    "benchmarks/peers/run_optimum_neuron.py {input} {output}",
)


def job(name: str, shape: str, tp: int) -> Job:
    source = Input("benchmarks.inputs:neuron", (shape, tp))
    return Job(name, source, "neuron consolidate {input} {output}", PEER, must_be=5, within_cp=1.25)


JOBS = [
    replace(job("neuron TP 8, 2.3 GB", "1b", 8), headline="Neuron shards"),
    replace(job("neuron TP 8, 2.3 GB, cold cache", "1b", 8), cold=True, peer=None),
    replace(
        job("neuron TP 8, 2.3 GB, to .bin", "1b", 8),
        command="neuron consolidate {input} {output} -f pytorch",
        peer=None,
    ),
    job("neuron TP 2, 2.3 GB", "1b", 2),
    job("neuron TP 32, 2.5 GB", "1b", 32),
    replace(job("neuron TP 8, 8.4 GB", "4b", 8), must_be=2, check="benchmarks.compare:includes_tensors"),
    replace(job("neuron TP 2, tiny", "tiny", 2), must_be=8, within_cp=None),
]
