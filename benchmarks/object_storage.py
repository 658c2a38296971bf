"""What a conversion fetches from S3, and its memory: `python -m benchmarks.object_storage`.

The server is moto's, on loopback, so times would say nothing about S3. It needs the packages of .ci/requirements.txt.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.s3 import local_s3

from .harness import ENVIRONMENT, Input

SOURCES = {
    "ZeRO-3 with optimizer state, 8 ranks": (Input("benchmarks.rank_inputs:zero3", ("50m", 8, True)), "checkpoint"),
    "DCP with optimizer state, 8 ranks": (Input("benchmarks.dcp_inputs:fsdp_with_optimizer", ("50m", 8)), ""),
    "Neuron xser, TP 8": (Input("benchmarks.inputs:neuron", ("50m", 8)), ""),
}
MOST_FETCHED = 1.1
# The process reports its own peak: a child's would start from that of the server in this one.
CODE = (
    "import sys, optimum_ckpt; print(optimum_ckpt.consolidate(*sys.argv[1:]).bytes, open('/proc/self/status').read())"
)


def main(work: Path) -> None:
    print("| S3 to S3 | Stored | Weights | Fetched / weights | Requests | Peak |\n|---|---|---|---|---|---|")
    ratios = []
    with local_s3() as s3:
        for number, (title, (source, inner)) in enumerate(SOURCES.items()):
            s3.client.create_bucket(Bucket=(bucket := f"case-{number}"))
            s3.bucket, folder = bucket, source.build(work) / inner
            url, s3.requests, s3.bytes_served = s3.upload(folder, "source"), [], 0
            command = [sys.executable, "-c", CODE, url, s3.url("output")]
            printed = subprocess.check_output(command, env=ENVIRONMENT | s3.environment, text=True)
            weights, peak = int(printed.split()[0]), int(re.findall(r"VmHWM:\s*(\d+)", printed)[0]) * 1024
            stored = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
            ratios.append(s3.bytes_served / weights)
            sizes = f"{stored / 1e6:.0f} MB | {weights / 1e6:.0f} MB"
            print(f"| {title} | {sizes} | {ratios[-1]:.3f} | {len(s3.requests):,} | {peak / 1e6:.0f} MB |", flush=True)
    sys.exit(max(ratios) > MOST_FETCHED)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
