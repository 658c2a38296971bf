"""Times a save with BitNetCallback against onebitllms, and LISA against full fine-tuning and LoRA.

Prints two Markdown tables, and exits with 1 if the stall is not 20 times shorter. Each row is a process of its own.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from .harness import ENVIRONMENT, ROOT, python_with
from .jobs.bitnet import model, peer

MUST_BE = 20
METHODS = {"full": "Full fine-tuning", "lisa": "LISA, 2 of 16 layers", "lora": "LoRA, rank 16, all linear layers"}


def run(python: str, function: str, *arguments: object) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        code = (
            "import json, pathlib, benchmarks.training_runs as runs; "
            f"pathlib.Path({str(result)!r}).write_text(json.dumps(runs.{function}(*{arguments!r})))"
        )
        process = subprocess.run([python, "-c", code], cwd=ROOT, env=ENVIRONMENT, capture_output=True, text=True)
        if process.returncode:
            sys.exit(f"{function}{arguments} failed:\n{process.stderr[-3000:]}")
        return json.loads(result.read_text())


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
    print()


def compare_saves(work: Path, shape: str) -> float:
    source, theirs = str(model(shape).build(work)), peer("quantize_to_1bit")
    results = {
        "`BitNetCallback`": run(sys.executable, "saves", source, str(work), False),
        f"{theirs.name} in `on_save`": run(python_with(theirs.requirements, work), "saves", source, str(work), True),
    }
    ours, other = (result["stall"] for result in results.values())
    print_table(
        ("Packing each save", "Training stalls", "Packed after", "Steps slowed by, in all", "Stall shorter by"),
        (
            [
                name,
                f"{result['stall'] * 1000:,.0f} ms",
                f"{result['packed_after']:.1f} s",
                f"{result['slowed']:.1f} s",
                f"{other / result['stall']:,.0f}x",
            ]
            for name, result in results.items()
        ),
    )
    return other / ours


def compare_methods(work: Path, width: int) -> None:
    results = {name: run(sys.executable, "fine_tuning", method, width, str(work)) for method, name in METHODS.items()}
    size = next(iter(results.values()))["parameters"]
    print_table(
        (f"Method ({size / 1e6:.0f} M parameters)", "Peak memory", "Optimizer state", "Step time"),
        (
            [name, f"{result['peak'] / 1e6:,.0f} MB", f"{result['state'] / 1e6:,.0f} MB", f"{result['step']:.2f} s"]
            for name, result in results.items()
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.training", description=__doc__)
    parser.add_argument("--work", type=Path, default=ROOT / "build/benchmarks", help="for inputs and environments")
    parser.add_argument("--tiny", action="store_true", help="only try the script, on very small models")
    arguments = parser.parse_args()
    work = arguments.work.absolute()
    ratio = compare_saves(work, "tiny" if arguments.tiny else "1b")
    compare_methods(work, 64 if arguments.tiny else 1024)
    sys.exit(None if arguments.tiny or ratio >= MUST_BE else f"The stall is not {MUST_BE}x shorter than onebitllms'.")


if __name__ == "__main__":
    main()
