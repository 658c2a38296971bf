"""How planning grows with ranks, and converting with size: `python -m benchmarks.scale`.

The sources are sparse files, so reading them costs no disk time. The outputs are real, and need 20 GB free.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from .harness import ENVIRONMENT, ROOT, Input

INPUTS = "benchmarks.sparse_inputs"
PLANS = {
    "zero3": ("ZeRO-3 with optimizer state", Input(f"{INPUTS}:zero3", ("405b", 126, 512))),
    "neuron": ("Neuron, TP 32 x PP 16", Input(f"{INPUTS}:neuron", ("405b", 126, 32, 16))),
    "dcp": ("DCP", Input(f"{INPUTS}:dcp", ("405b", 126, 512))),
}
PLAN_SECONDS, PLAN_MB, CONVERSION_MB = 30, 1000, 300
OUTER_GB, LAYER_GB = 0.524, 0.243  # of the "small" sizes, in float32
NO_ROOM = "but its disk has"  # the last check of planning, which few machines pass at 405 B


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float
    output_gb: float

    def row(self, job: str, limit: str, is_met: bool) -> str:
        figures = f"{self.seconds:.1f} s | {self.cpu_seconds:.1f} s | {self.peak_mb:.0f} MB"
        return f"| {job} | {figures} | {limit} | {'yes' if is_met else 'NO'} |"


def consolidate(source: Input, parent: Path | None, *, dry_run: bool) -> Usage:
    """One whole process, on an input that is built for it and then deleted."""
    work = Path(tempfile.mkdtemp(prefix="scale-", dir=parent))
    try:
        command = [Path(sys.executable).with_name("optimum-cli"), "ckpt", "consolidate", source.build(work)]
        command += [work / "output", "--dry-run" if dry_run else "--quiet"]
        started = time.perf_counter()
        process = subprocess.Popen(command, cwd=ROOT, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        printed = process.stdout.read().decode(errors="replace") if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        if status and not (dry_run and NO_ROOM in " ".join(printed.split())):
            sys.exit(f"{source} failed:\n{printed[-3000:]}")
        written = sum(path.stat().st_size for path in work.glob("output/*"))
        return Usage(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6, written / 1e9)
    finally:
        shutil.rmtree(work)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plans", nargs="*", choices=list(PLANS), default=list(PLANS))
    parser.add_argument("--gigabytes", nargs="*", type=float, default=[5, 10, 20])
    parser.add_argument("--work", type=Path, help="an existing folder on the disk to use")
    arguments = parser.parse_args()

    print("| Job | Time | CPU time | Peak memory | Limit | Met |\n|---|--:|--:|--:|---|---|", flush=True)
    verdicts = []
    for title, source in map(PLANS.__getitem__, arguments.plans):
        usage = consolidate(source, arguments.work, dry_run=True)
        verdicts.append(usage.seconds < PLAN_SECONDS and usage.peak_mb < PLAN_MB)
        print(usage.row(f"Plan 405 B, 512 ranks: {title}", f"{PLAN_SECONDS} s, {PLAN_MB} MB", verdicts[-1]), flush=True)
    for gigabytes in arguments.gigabytes:
        layers = max(1, round((gigabytes - OUTER_GB) / LAYER_GB))
        usage = consolidate(Input(f"{INPUTS}:zero3", ("small", layers, 8)), arguments.work, dry_run=False)
        verdicts.append(usage.peak_mb < CONVERSION_MB)
        job = f"Convert {usage.output_gb:.1f} GB: ZeRO-3, 8 ranks ({usage.seconds / usage.output_gb:.2f} s/GB)"
        print(usage.row(job, f"{CONVERSION_MB} MB", verdicts[-1]), flush=True)
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
