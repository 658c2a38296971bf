"""Prints the size and perplexity of a small model in each GGUF type, as a Markdown table.

`llama-perplexity`, which must be on PATH, scores the text and the windows of `benchmarks.perplexity`.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

from optimum_ckpt import consolidate, quantize

from .jobs.gguf import DTYPES
from .perplexity import MODEL, WINDOW, WINDOWS, text


def row(model: str, kind: str, folder: Path) -> str:
    path, prompt = folder / "model.gguf", folder / "text.txt"
    result = consolidate(model, path, dtype=DTYPES[kind]) if kind in DTYPES else quantize(model, path, scheme=kind)
    prompt.write_text(text())
    windows = ["-c", str(WINDOW), "-b", str(WINDOW), "--chunks", str(WINDOWS)]
    command = ["llama-perplexity", "-m", path, "-f", prompt, "--no-escape", *windows]
    printed = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, errors="replace")
    (perplexity,) = re.findall(r"Final estimate: PPL = ([\d.]+)", printed)
    return f"| `{kind}` | {result.bytes / 1e6:.0f} MB | {float(perplexity):,.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gguf_perplexity", description=__doc__)
    parser.add_argument("kinds", nargs="*", default=[*DTYPES, "q8_0", "q4_0", "tq1_0", "tq2_0"])
    parser.add_argument("--model", default=MODEL)
    arguments = parser.parse_args()
    print("| Type | File | Perplexity |\n|---|---|---|")
    for kind in arguments.kinds:
        with tempfile.TemporaryDirectory() as folder:
            print(row(arguments.model, kind, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
