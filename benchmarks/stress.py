"""Kills a conversion at random moments, and checks what is left and that a rerun finishes it.

python -m benchmarks.stress [KILLS]
"""

import hashlib
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.support.models import save_tiny, tiny_model
from tests.support.neuron import save_neuron

CLI = Path(sys.executable).with_name("optimum-cli")
SIZES = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 8, "vocab_size": 8192}
ENTRY_POINTS = {"model.safetensors", "model.safetensors.index.json"}


def visible(folder: Path) -> dict[str, str]:
    paths = [path for path in folder.rglob("*") if path.is_file() and "/." not in f"/{path.relative_to(folder)}"]
    return {str(path.relative_to(folder)): hashlib.sha1(path.read_bytes()).hexdigest() for path in paths}


def start(command: list[object], output: Path) -> tuple[subprocess.Popen[bytes], float]:
    """The process, and the moment at which it began to touch the disk."""
    process = subprocess.Popen([str(word) for word in command], stdout=subprocess.DEVNULL)
    return process, wait_until_staging(True, process, output)


def wait_until_staging(exists: bool, process: subprocess.Popen[bytes], output: Path) -> float:
    while process.poll() is None and bool([*output.parent.glob(".*"), *output.glob(".*")]) != exists:
        time.sleep(0.0005)
    return time.perf_counter()


def main(kills: int, work: Path) -> None:
    model, output = tiny_model(**SIZES), work / "outputs/model"
    source = save_neuron(work / "source", model.state_dict(), model.config.to_diff_dict(), tp=2)
    command = [CLI, "ckpt", "consolidate", source, output, "--max-shard-size", "8MB", "--overwrite", "--json"]
    save_tiny(work / "other", seed=1, rms_norm_eps=1e-3, **SIZES)
    subprocess.run([*command[:3], work / "other", work / "old", *command[5:]], check=True, stdout=subprocess.DEVNULL)
    (work / "old/generation_config.json").unlink()  # so that both outputs have the same names, and could be mixed
    untouched, outcomes, moments = visible(source), Counter[str](), random.Random(0)

    durations: dict[bool, float] = {}  # of the staging area; the kills fall within that time, or just after
    output.parent.mkdir()
    for has_old in (False, True) * 3:
        if has_old:
            shutil.copytree(work / "old", output)
        process, began = start(command, output)
        durations[has_old] = min(wait_until_staging(False, process, output) - began, durations.get(has_old, 60))
        process.wait()
        new = visible(output)
        shutil.rmtree(output)

    for number in range(kills):
        if has_old := bool(number % 2):
            shutil.copytree(work / "old", output)
        before = visible(output)
        process, _ = start(command, output)
        time.sleep(moments.uniform(0, 1.2 * durations[has_old]))
        process.kill()
        process.wait()

        after = visible(output)
        if after == before and output.exists() == has_old:
            outcomes["as it was"] += 1
        elif after == new:
            outcomes["the new model"] += 1
        elif has_old and not ENTRY_POINTS & after.keys():
            outcomes["unloadable, between the final renames"] += 1
        else:
            sys.exit(f"Kill {number} left a mixture: {sorted(after)}")

        result = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        outcomes["reruns that resumed"] += any("Resumed" in note for note in result["notes"])
        if visible(output) != new or list(output.parent.rglob(".*")):
            sys.exit(f"The rerun after kill {number} left a wrong model or debris.")
        shutil.rmtree(output)
    if visible(source) != untouched:
        sys.exit("The source changed.")
    print(f"{kills} kills: " + "; ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(int(sys.argv[1]) if len(sys.argv) > 1 else 200, Path(folder))
