"""Prints the size and perplexity of a small model in each scheme, as a Markdown table.

The text is the start of Python's own help topics, so no data set is needed. It differs between Python versions:
compare only rows that one interpreter printed. As in `llama-perplexity`, the text is cut into windows, and only the
second half of each is scored, so that every scored token has some context.
"""

import argparse
import math
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

from optimum_ckpt import consolidate, quantize

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMES = ("dense", "fp8", "fp8-block", "w8a8", "w8a16", "w4a16", "w4a16:32", "bitnet")
WINDOWS, WINDOW = 8, 512


def text() -> str:
    """More than enough for the windows, with the wrapped lines joined."""
    return " ".join(" ".join(topics[name] for name in sorted(topics)).split())[: 8 * WINDOWS * WINDOW]


@torch.no_grad()
def perplexity(folder: Path) -> float:
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text(), return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    losses = [
        torch.nn.functional.cross_entropy(model(window[None]).logits[0, WINDOW // 2 : -1], window[WINDOW // 2 + 1 :])
        for window in tokens[0, : WINDOWS * WINDOW].view(WINDOWS, WINDOW)
    ]
    return math.exp(torch.stack(losses).mean())


def row(model: str, label: str, folder: Path) -> str:
    scheme, _, group_size = label.partition(":")
    options = {"group_size": int(group_size)} if group_size else {}
    if scheme == "dense":
        consolidate(model, folder)
    else:
        quantize(model, folder, scheme=scheme, **options)
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    return f"| `{label}` | {size / 1e6:.0f} MB | {perplexity(folder):,.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.perplexity", description=__doc__)
    parser.add_argument("schemes", nargs="*", default=SCHEMES, help="such as fp8, or w4a16:32 for a group size")
    parser.add_argument("--model", default=MODEL)
    arguments = parser.parse_args()
    torch.compiler.set_stance("force_eager")  # BitNet's layers would need a C++ compiler
    print("| Scheme | Weights | Perplexity |\n|---|---|---|")
    for label in arguments.schemes:
        with tempfile.TemporaryDirectory() as folder:
            print(row(arguments.model, label, Path(folder) / "model"), flush=True)


if __name__ == "__main__":
    main()
