"""The steps of a training run, and what the trainer recorded about them."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.errors import DamagedCheckpointError, parsing
from ..core.files import File
from ..core.names import MAX_NAME_LENGTH
from ..formats.json_file import read_json
from ..formats.manifest import MANIFEST_NAME, is_release

STEP_NAME = re.compile(
    r"(?:checkpoint[-_]|global_step_?|iter_|step[-_])?(\d{1,18})(?:\.(?:pt|pth|ckpt|bin|safetensors))?"
    r"|(?:.*[-_])?step=(\d{1,18})(?:[-_].*)?\.ckpt",  # Lightning
    re.IGNORECASE | re.ASCII,
)
STATE_NAME, ARGUMENTS_NAME = "trainer_state.json", "training_args.bin"
LATEST = "latest"  # DeepSpeed's pointer
RAY_INNER_NAME = "checkpoint"  # where Ray Train's callbacks put what the trainer saved
CONTAINER = "checkpoints"  # Lightning and accelerate keep a run's steps in a folder of this name
TIMINGS = ("_runtime", "_per_second", "_preparation_time")


@dataclass(frozen=True, order=True)
class Step:
    number: int
    path: Path


def step_number(name: str) -> int | None:
    match = STEP_NAME.fullmatch(name) if len(name) <= MAX_NAME_LENGTH else None
    return int(match[1] or match[2]) if match else None


def read_pointer(path: Path) -> str:
    """A file that names a step. People edit it to choose another."""
    file = File.at(path)
    return file.read(0, min(file.size, MAX_NAME_LENGTH)).decode("utf-8-sig", "replace").strip()


def list_steps(run: Path) -> list[Step]:
    """In order. Empty for a folder that is one checkpoint, also where DeepSpeed's tag folder lies inside it."""
    if (run / LATEST).is_file():
        tag = read_pointer(run / LATEST)
        is_named = step_number(tag) is None and any(path.name == tag for path in run.iterdir())  # such as "final"
        if is_named or (run / STATE_NAME).exists():
            return []
    for folder in (run, run / CONTAINER):
        steps = [
            Step(number, path)
            for path in (folder.glob("[!.]*") if folder.is_dir() else ())
            if (number := step_number(path.name)) is not None and (path.is_dir() or path.suffix)
            if not is_release(path / MANIFEST_NAME)
        ]
        if steps:
            return sorted(steps)
    return []


def trainer_state(step: Path) -> dict[str, Any] | None:
    """None where it is absent or was cut off."""
    for folder in (step, step / RAY_INNER_NAME):
        with suppress(DamagedCheckpointError):
            return read_json(folder / STATE_NAME)
    return None


def best_step(state: dict[str, Any]) -> int | None:
    """By number, since the recorded path is that of the machine which trained."""
    if type(number := state.get("best_global_step")) is int:
        return number
    return step_number(re.split(r"[/\\]", str(state.get("best_model_checkpoint")).rstrip("/\\"))[-1])


def metrics_at(state: dict[str, Any] | None, number: int | None) -> dict[str, float]:
    """The evaluation of that very step, and the last training loss up to it."""
    metrics: dict[str, float] = {}
    with parsing(Path(STATE_NAME)):
        for entry in (state or {}).get("log_history") or []:
            step = entry.get("step", 0)
            for key, value in entry.items():
                is_evaluation = step == number and key.startswith("eval_") and not key.endswith(TIMINGS)
                is_wanted = is_evaluation or (key == "loss" and step <= (number or 0))
                if is_wanted and type(value) in (int, float):
                    metrics[key] = value
        return {key: value for key, value in metrics.items() if math.isfinite(value)}
