"""The other commands, and the costs of starting."""

import sys

from ..harness import Input, Job, Peer

MODEL = Input("benchmarks.inputs:huggingface", ("1b",))
TINY = Input("benchmarks.inputs:huggingface", ("tiny",))
BARE_HELP = Peer("`optimum-cli --help`", (), f"{sys.prefix}/bin/optimum-cli --help")
API = "-c 'import sys, optimum_ckpt; optimum_ckpt.{}(*sys.argv[1:], {})' {{input}} {{output}}"

JOBS = [
    Job("export with SHA-256, 2.3 GB", MODEL, "ckpt export {input} {output}", within_cp=1.5),
    Job("export with SHA-256, 8.4 GB", Input(MODEL.function, ("4b",)), "ckpt export {input} {output}", within_cp=1.5),
    Job("export to fp8, 2.3 GB", MODEL, "ckpt export {input} {output} --scheme fp8"),
    Job("inspect, 2.3 GB", MODEL, "ckpt inspect {input}"),
    Job("Python API: consolidate, 2.3 GB", MODEL, API.format("consolidate", ""), program="python", within_cp=1.25),
    Job("Python API: bitnet, 2.3 GB", MODEL, API.format("quantize", 'scheme="bitnet"'), program="python"),
    Job("first run: bitnet, 2.3 GB", MODEL, "ckpt quantize {input} {output} --scheme bitnet", compiles=True),
    Job("`ckpt --help`", TINY, "ckpt --help", BARE_HELP, must_be=1 / 1.5, check=None),
]
