"""`inspect_checkpoint`: what a checkpoint or a run holds, from its metadata alone."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..backends.locate import locate_metadata
from ..backends.steps import Step, best_step, list_steps, metrics_at, trainer_state
from ..core.errors import CheckpointError, DamagedCheckpointError, parsing
from ..core.model import Checkpoint, Model
from ..formats.weight_files import CONFIG_NAME
from ..transforms.completeness import check_complete
from ..transforms.ties import is_tied, settle_ties
from .guard import guarded
from .opening import describe_checkpoint, named_for_saving
from .options import Options, Place
from .runs import number_of, require_finished


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dtype: str
    shape: list[int]


@dataclass(frozen=True)
class AdapterInfo:
    name: str
    method: str | None
    rank: int | None
    alpha: float | None
    targets: list[str] | str | None


@dataclass(frozen=True)
class StepInfo:
    step: int
    name: str
    best: bool
    metrics: dict[str, float]
    complete: bool
    problem: str | None


@dataclass(frozen=True)
class Inspection:
    """For a run, `steps` lists them all, and the other fields describe the latest complete one."""

    source: Path
    format: str | None = None
    parallelism: dict[str, int] = field(default_factory=dict)
    step: int | None = None
    architecture: str | None = None
    tensor_count: int = 0
    parameters: int = 0
    dtypes: dict[str, int] = field(default_factory=dict)  # stored elements of each
    bytes: int = 0  # of the weights, once consolidated
    adapters: list[AdapterInfo] = field(default_factory=list)
    quantization: str | None = None
    complete: bool = True
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    steps: list[StepInfo] = field(default_factory=list)
    tensors: list[TensorInfo] | None = None


@guarded
def inspect_checkpoint(
    source: Place, *, tensors: bool = False, config: Place | None = None, weights: str | None = None
) -> Inspection:
    """Describes a checkpoint or a run. Damage is part of the answer, not an error.

    inspect_checkpoint("run/checkpoint-500").complete
    """
    path, options = locate_metadata(source), Options(config=config, weights=weights)
    if not (steps := list_steps(path)):
        return _inspect(path, options, tensors)

    states = [trainer_state(step.path) for step in steps]
    best = best_step(next(filter(None, reversed(states)), {}))
    found = [_inspect_step(step, steps, path, options, tensors) for step in steps]
    rows = [
        StepInfo(
            step.number,
            step.path.name,
            step.number == best,
            metrics_at(state, step.number),
            each.complete,
            next(iter(each.problems), None),
        )
        for step, state, each in zip(steps, states, found, strict=True)
    ]
    return replace(next((each for each in reversed(found) if each.complete), found[-1]), steps=rows)


def _inspect_step(step: Step, steps: list[Step], run: Path, options: Options, tensors: bool) -> Inspection:
    try:
        require_finished(step, steps)
        return _inspect(step.path, options, tensors, run)
    except CheckpointError as error:
        return Inspection(step.path, step=step.number, complete=False, problems=[str(error)])


def _inspect(path: Path, options: Options, with_tensors: bool, *outer: Path) -> Inspection:
    try:
        checkpoint = describe_checkpoint(path, options, outer)
    except DamagedCheckpointError as error:
        return Inspection(path, error.format, complete=False, problems=[str(error)])

    model, problems = checkpoint.model, []
    try:
        with parsing(Path(CONFIG_NAME)):
            named = named_for_saving(model)
            # Telling whether a tied pair has diverged would mean reading it.
            model = settle_ties(named, same=lambda *_: True) if is_tied(named) else named
            model = check_complete(model) if model.tensors and not checkpoint.adapters else model
    except DamagedCheckpointError as error:
        problems.append(str(error))
    with parsing(Path(CONFIG_NAME)):
        return _described(path, replace(checkpoint, model=model), problems, with_tensors)


def _described(path: Path, checkpoint: Checkpoint, problems: list[str], with_tensors: bool) -> Inspection:
    model = checkpoint.model
    named = [item for each in (model, *checkpoint.adapters.values()) for item in each.tensors.items()]
    dtypes: Counter[str] = Counter()
    for _, tensor in named:
        dtypes[tensor.dtype.name] += tensor.size
    has_no_config = model.tensors and model.config is None and not checkpoint.adapters
    return Inspection(
        source=path,
        format=checkpoint.format,
        parallelism=dict(checkpoint.parallelism),
        step=number_of(path, checkpoint),
        architecture=model.architecture or model.setting("model_type"),
        tensor_count=len(named),
        parameters=dtypes.total() + _unpacked_size(model) - sum(tensor.size for tensor in model.tensors.values()),
        dtypes=dict(dtypes.most_common()),
        bytes=sum(tensor.nbytes for _, tensor in named),
        adapters=[_adapter_info(name, adapter) for name, adapter in checkpoint.adapters.items()],
        quantization=_quantization(model),
        complete=not problems,
        problems=problems,
        notes=[*model.notes, *(["There is no config.json to hold the tensors against."] if has_no_config else [])],
        tensors=[TensorInfo(name, t.dtype.name, list(t.shape)) for name, t in named] if with_tensors else None,
    )


def _unpacked_size(model: Model) -> int:
    if model.is_packed:
        from ..quantization.dequantize import dequantized

        with suppress(CheckpointError):  # a method that we cannot read
            model = dequantized(model)
    return sum(tensor.size for tensor in model.tensors.values())


def _adapter_info(name: str, adapter: Model) -> AdapterInfo:
    return AdapterInfo(name, *(adapter.setting(key) for key in ("peft_type", "r", "lora_alpha", "target_modules")))


def _quantization(model: Model) -> str | None:
    settings: dict[str, Any] = model.setting("quantization_config", {})
    if not settings:
        return None
    detail = "online, latent weights" if model.is_online_bitnet else ", ".join(settings.get("config_groups") or ())
    return str(settings.get("quant_method", "unknown")) + (f" ({detail})" if detail else "")
