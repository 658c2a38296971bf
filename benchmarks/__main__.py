"""Builds large inputs, times each job, and prints a Markdown table. Exits with 1 if a target is missed.

A run of every job with its peer also rewrites the table in docs/benchmarks.md, and the chart.
"""

import argparse
import pkgutil
import shutil
import sys
from fnmatch import fnmatch
from importlib import import_module
from pathlib import Path

from . import jobs
from .harness import ROOT, Job, Timing, measure
from .report import HEADER, publish, row


def all_jobs() -> list[Job]:
    modules = [import_module(f"{jobs.__name__}.{module.name}") for module in pkgutil.iter_modules(jobs.__path__)]
    return [job for module in modules for job in module.JOBS]


def misses(job: Job, timings: dict[str, Timing]) -> list[str]:
    ours, found = timings["ours"], []
    if ours.peak_mb >= job.under_mb:
        found.append(f"{job.name}: not under {job.under_mb} MB")
    if job.within_cp and ours.seconds > job.within_cp * timings["cp"].seconds:
        found.append(f"{job.name}: not within {job.within_cp}x of cp")
    if "peer" in timings and ours.seconds * job.must_be > timings["peer"].seconds:
        found.append(f"{job.name}: not {job.must_be:.2g}x as fast as its peer")
    return found


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="job names to run, such as 'neuron*'")
    parser.add_argument("--work", type=Path, default=ROOT / "build/benchmarks", help="for inputs and environments")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--keep", action="store_true", help="keep the inputs for the next run; all take over 100 GB")
    arguments = parser.parse_args()
    work = arguments.work.absolute()

    chosen = [job for job in all_jobs() if any(fnmatch(job.name, pattern) for pattern in arguments.patterns)]
    print(HEADER)
    timings = {}
    for source in dict.fromkeys(job.input for job in chosen):  # so that the disk holds one input at a time
        for job in (job for job in chosen if job.input == source):
            timings[job] = measure(job, work, arguments.runs, with_peer=not arguments.no_peers)
            print(row(job, timings[job]), flush=True)
        if not arguments.keep:
            shutil.rmtree(source.build(work))
    if chosen == all_jobs() and not arguments.no_peers:
        publish([(job, timings[job]) for job in chosen])
    sys.exit("\n".join(miss for job in chosen for miss in misses(job, timings[job])) or None)


main()
