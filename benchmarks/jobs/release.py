"""The other commands, and the costs of starting."""

import sys

from ..harness import Input, Job, Peer

MODEL = Input("benchmarks.inputs:huggingface", ("1b",))
TINY = Input("benchmarks.inputs:huggingface", ("tiny",))
NEURON = Input("benchmarks.inputs:neuron", ("1b", 8))
VERIFY = "-c 'import sys, optimum_ckpt; assert optimum_ckpt.verify(sys.argv[1])' {input}"
BARE_HELP = Peer("`optimum-cli --help`", (), f"{sys.prefix}/bin/optimum-cli --help")
API = "-c 'import sys, optimum_ckpt; optimum_ckpt.{}(*sys.argv[1:], {})' {{input}} {{output}}"

JOBS = [
    Job("export with SHA-256, 2.3 GB", MODEL, "ckpt export {input} {output}", within_cp=1.5),
    Job("export with SHA-256, 8.4 GB", Input(MODEL.function, ("4b",)), "ckpt export {input} {output}", within_cp=1.5),
    Job("export to fp8, 2.3 GB", MODEL, "ckpt export {input} {output} --scheme fp8"),
    Job("inspect, 2.3 GB", MODEL, "ckpt inspect {input}"),
    Job("verify, 2.3 GB", MODEL, "ckpt verify {input}"),
    # The one path above 300 MB: importing any of transformers' model classes takes more.
    Job("verify through transformers' loader, 2.3 GB", MODEL, "ckpt verify {input} --with-transformers", under_mb=700),
    Job("verify, neuron TP 8 with its CRCs, 2.3 GB", NEURON, "ckpt verify {input}"),
    Job(
        "verify, an fp8 release against its source, 2.3 GB",
        Input("benchmarks.inputs:quantized", ("1b", "fp8")),
        "ckpt verify {input}/release --against {input}/source",
        copy="cp -r {input}/source {output}",
    ),
    Job("Python API: consolidate, 2.3 GB", MODEL, API.format("consolidate", ""), program="python", within_cp=1.25),
    Job("Python API: bitnet, 2.3 GB", MODEL, API.format("quantize", 'scheme="bitnet"'), program="python"),
    Job("Python API: export to w4a16, 2.3 GB", MODEL, API.format("export", 'scheme="w4a16"'), program="python"),
    Job("Python API: verify, 2.3 GB", MODEL, VERIFY, program="python"),
    Job("first run: bitnet, 2.3 GB", MODEL, "ckpt quantize {input} {output} --scheme bitnet", compiles=True),
    Job("`ckpt --help`", TINY, "ckpt --help", BARE_HELP, must_be=1 / 1.5, check=None),
]
