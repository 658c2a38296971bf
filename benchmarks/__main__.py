"""Builds large inputs, times each job, and prints a Markdown table. Exits with 1 if a target is missed."""

import argparse
import pkgutil
import shutil
import sys
from fnmatch import fnmatch
from importlib import import_module
from pathlib import Path

from . import jobs
from .harness import ROOT, Job, Timing, measure

MOST_MB = 300
COLUMNS = ("Job", "Ours", "Peak", "`cp` + `sync`", "Ratio", "Peer", "Its time", "Its peak", "Faster by")


def all_jobs() -> list[Job]:
    modules = [import_module(f"{jobs.__name__}.{module.name}") for module in pkgutil.iter_modules(jobs.__path__)]
    return [job for module in modules for job in module.JOBS]


def row(job: Job, timings: dict[str, Timing]) -> list[str]:
    ours, copy, peer = timings["ours"], timings["cp"], timings.get("peer")
    cells = [job.name, f"{ours.seconds:.2f} s", f"{ours.peak_mb:.0f} MB"]
    cells += [f"{copy.seconds:.2f} s", f"{ours.seconds / copy.seconds:.2f}"]
    if not (peer and job.peer):
        return [*cells, "", "", "", ""]
    return [
        *cells,
        job.peer.name,
        f"{peer.seconds:.1f} s",
        f"{peer.peak_mb / 1000:.1f} GB",
        f"{peer.seconds / ours.seconds:.1f}x",
    ]


def misses(job: Job, timings: dict[str, Timing]) -> list[str]:
    ours, found = timings["ours"], []
    if ours.peak_mb >= MOST_MB:
        found.append(f"{job.name}: not under {MOST_MB} MB")
    if job.within_cp and ours.seconds > job.within_cp * timings["cp"].seconds:
        found.append(f"{job.name}: not within {job.within_cp}x of cp")
    if job.must_be and "peer" in timings and ours.seconds * job.must_be > timings["peer"].seconds:
        found.append(f"{job.name}: not {job.must_be}x faster than its peer")
    return found


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="job names to run, such as 'neuron*'")
    parser.add_argument(
        "--work", type=Path, default=ROOT / "build/benchmarks", help="for inputs and peers' environments"
    )
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--keep", action="store_true", help="keep the inputs for the next run; they take over 50 GB")
    arguments = parser.parse_args()
    work = arguments.work.absolute()

    chosen = [job for job in all_jobs() if any(fnmatch(job.name, pattern) for pattern in arguments.patterns)]
    print(f"| {' | '.join(COLUMNS)} |\n|{'---|' * len(COLUMNS)}")
    missed = []
    for number, job in enumerate(chosen):
        timings = measure(job, work, arguments.runs, with_peer=not arguments.no_peers)
        print(f"| {' | '.join(row(job, timings))} |", flush=True)
        missed += misses(job, timings)
        if not arguments.keep and all(later.input != job.input for later in chosen[number + 1 :]):
            shutil.rmtree(job.input.build(work))
    sys.exit("\n".join(missed) or None)


main()
