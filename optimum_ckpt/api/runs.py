"""Chooses the steps of a run that an export reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..backends.steps import STATE_NAME, Step, best_step, list_steps, step_number, trainer_state
from ..core.errors import CheckpointNotFoundError, DamagedCheckpointError, OptionError, some
from ..core.model import Checkpoint
from ..formats.json_file import read_json
from ..formats.weight_files import weight_files_in
from .opening import open_checkpoint
from .options import Options

MOST_LISTED = 40


@dataclass(frozen=True)
class OpenStep:
    number: int | None
    path: Path
    checkpoint: Checkpoint
    state: dict[str, Any] | None


@dataclass(frozen=True)
class Choice:
    run: Path
    steps: list[OpenStep]  # in order; the last is the chosen one
    notes: list[str]


def choose_steps(path: Path, wanted: int | str, count: int, options: Options) -> Choice:
    """`count` sound steps that end at `wanted`: "latest", "best", "final" or a number."""
    wanted = str(wanted).strip().lower()
    if wanted not in ("latest", "best", "final") and step_number(wanted) is None:
        raise OptionError(f"--step must be latest, best, final or a step number, not {wanted!r}.")
    steps = [] if wanted == "final" else list_steps(path)
    if not steps:
        return _single(path, wanted, count, options)

    number = None if wanted == "latest" else _best(path, steps) if wanted == "best" else step_number(wanted)
    if number is not None and number not in {step.number for step in steps}:
        raise CheckpointNotFoundError(
            f"{path} has no step {number}{', which was the best' if wanted == 'best' else ''}. "
            f"Its steps are {some((step.number for step in steps), MOST_LISTED)}."
        )
    opened: list[OpenStep] = []
    notes = []
    for step in reversed(steps):
        if len(opened) < count and (number is None or step.number <= number):
            if twins := [other.path.name for other in steps if other.number == step.number and other != step]:
                raise OptionError(f"Both {twins[0]} and {step.path.name} are step {step.number}. Name one as RUN.")
            try:
                # A step that the user asks for need only have whole weights.
                opened.insert(0, _open(step, path, options, siblings=() if step.number == number else steps))
            except (DamagedCheckpointError, CheckpointNotFoundError) as error:
                if step.number == number:
                    raise
                notes.append(f"Skipped {step.path.name}: {error}")
    if not opened:
        raise DamagedCheckpointError(f"No step of {path} is complete. {notes[0]}")
    if len(opened) < count:
        raise OptionError(f"--average-last {count} needs more steps than the {len(opened)} complete ones up to there.")
    if wanted == "latest" and weight_files_in(path):
        notes.append("The run folder also holds a model of its own; --step final exports that one.")
    return Choice(path, opened, notes)


def require_finished(step: Step, siblings: Sequence[Step]) -> None:
    """Trainer writes its state last, so a step without one, in a run that has them, was cut off."""
    if step.path.is_dir() and trainer_state(step.path) is None:
        earlier = (other for other in siblings if other.number < step.number)
        if any(trainer_state(other.path) is not None for other in earlier):
            raise DamagedCheckpointError(f"{step.path} has no whole {STATE_NAME}, so its save did not finish.")


def number_of(path: Path, checkpoint: Checkpoint) -> int | None:
    recorded = (trainer_state(checkpoint.folder or path) or {}).get("global_step")
    numbers = (step_number(path.name), step_number((checkpoint.folder or path).name), recorded, checkpoint.step)
    return next((number for number in numbers if type(number) is int), None)


def _open(step: Step, run: Path, options: Options, siblings: Sequence[Step]) -> OpenStep:
    require_finished(step, siblings)
    return OpenStep(step.number, step.path, open_checkpoint(step.path, options, [run]), trainer_state(step.path))


def _best(run: Path, steps: Sequence[Step]) -> int:
    states = [
        state for place in (steps[-1].path, run, *(step.path for step in steps)) if (state := trainer_state(place))
    ]
    if not states and (unreadable := steps[-1].path / STATE_NAME).exists():
        read_json(unreadable)  # its error says why
    newest = max(
        states, key=lambda state: number if type(number := state.get("global_step")) is int else -1, default={}
    )
    if (number := best_step(newest)) is None:
        raise OptionError(
            f"No {STATE_NAME} in {run} names a best step; Trainer records one with `metric_for_best_model`. "
            "`ckpt inspect` lists the steps with their metrics."
        )
    return number


def _single(path: Path, wanted: str, count: int, options: Options) -> Choice:
    is_step = step_number(path.name) is not None
    checkpoint = open_checkpoint(path, options, [path.parent] if is_step else [])
    state, number = trainer_state(checkpoint.folder or path), number_of(path, checkpoint)
    asked = best_step(state or {}) if wanted == "best" else step_number(wanted)
    if count > 1 or (wanted not in ("latest", "final") and (asked is None or asked != number)):
        which = "" if number is None else f" (step {number})"
        raise OptionError(f"{path} is one checkpoint{which}. To choose among steps, name the run's folder.")
    return Choice(path.parent if is_step or path.is_file() else path, [OpenStep(number, path, checkpoint, state)], [])
