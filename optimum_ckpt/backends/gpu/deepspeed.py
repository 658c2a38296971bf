"""DeepSpeed checkpoints of ZeRO stages 0 to 3. Trained weights come from the optimizer's fp32 masters."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.errors import DamagedCheckpointError, parsing, some
from ...core.files import File
from ...core.model import Checkpoint, Tensors
from ...core.remote import for_each
from ...core.tensors import LazyTensor
from ...formats.inert_pickle import Instance
from ...formats.torch_reader import TorchArchive, open_archive, tensor_record
from ...formats.zip_file import END, END_MAGIC
from ..hints import Hints
from ..ranks import natural_shape
from ..steps import LATEST, STATE_NAME
from . import zero
from .deepspeed_files import Tag, find_tag, refuse_experts
from .packed_tiles import TileCollector

# `state_dict` drops it, but DeepSpeed lists parameters under the names that `named_parameters` gives.
HIDDEN_WRAPPER = "_checkpoint_wrapped_module."


def read(path: Path, hints: Hints) -> Checkpoint | None:
    if (folder := find_tag(path)) is None:
        return None
    tag = Tag.open(folder)
    with parsing(tag.model.file.path):
        state = tag.model.root
        wants_module = path == tag.model.file.path or not tag.optimizer_files or state.get("param_shapes") is None
        weights = _module_only(tag) if wants_module and not tag.has_partitioned_parameters else _with_masters(tag)
        tensors, notes = _state_dict(tag, weights.parameters)
    is_inside_run = any((folder.parent / name).is_file() for name in (LATEST, STATE_NAME))
    outer = folder.parent if is_inside_run or path == folder.parent else folder
    model = hints.model(tensors, outer, folder).noting(*weights.notes, *notes)
    step = state.get("global_steps")
    return Checkpoint(
        "deepspeed", model, parallelism=weights.parallelism, folder=outer, step=step if type(step) is int else None
    )


@dataclass(frozen=True)
class Weights:
    parameters: Tensors  # those that replace what the model file's state dict holds
    parallelism: dict[str, int]
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Masters:
    """What we need of one rank's optimizer file."""

    stage: int
    ranks: int
    groups: list[LazyTensor]
    gaps: Sequence[Sequence[int]] | None  # the padding after each parameter of each group

    @staticmethod
    def read(path: Path) -> "Masters":
        archive = open_archive(path)
        with parsing(path):
            state = archive.root["optimizer_state_dict"]
            refuse_experts(path.parent, state)
            stage = state.get("zero_stage", 1)  # the optimizer for bf16 with fp32 gradients records none
            stage = int(stage.args[0] if isinstance(stage, Instance) else stage)
            counts = state["partition_count"]
            key = "fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"
            groups: list[LazyTensor] = [archive.tensor(group, key) for group in state[key]]
            ranks = int(max(counts) if isinstance(counts, list) else counts)
            return Masters(stage, ranks, groups, state.get("param_alignment_paddings"))


def _module_only(tag: Tag) -> Weights:
    """Below stage 3, the model file alone is a whole model in its training precision."""
    state = tag.model.root
    ranks = {"ranks": int(state.get("dp_world_size", 1))}
    if state.get("param_shapes") is None and not tag.optimizer_files:
        return Weights({}, ranks | {"stage": 0})
    return Weights({}, ranks, ["No optimizer file was read, so these are the training weights, not the fp32 masters."])


def _with_masters(tag: Tag) -> Weights:
    state, is_stage_3 = tag.model.root, tag.has_partitioned_parameters
    present = tag.optimizer_files
    ranks = Masters.read(present[min(present)]).ranks if present else int(state["dp_world_size"])
    advice = "" if is_stage_3 else f", or point at {tag.model.file.path.name} for the weights in training precision"
    paths = tag.every_rank(present, ranks, advice)
    frozen = _frozen_parameters(tag.model, tag.every_rank(tag.model_files, ranks)) if is_stage_3 else {}

    groups = [_shapes(group) for group in state["param_shapes"]]
    first, *_ = everyone = for_each(Masters.read, paths, near=tag.folder)
    for path, masters in zip(paths, everyone, strict=True):
        if (masters.ranks, masters.stage == 3, len(masters.groups)) != (ranks, is_stage_3, len(groups)):
            raise DamagedCheckpointError(f"{path} belongs to another save than the rest of its folder.")

    trained: dict[str, LazyTensor] = {}
    for number, (shapes, *parts) in enumerate(zip(groups, *(each.groups for each in everyone), strict=True)):
        try:
            if is_stage_3:
                trained |= zero.from_cut_parameters(shapes, parts)
            else:
                trained |= zero.from_cut_group(shapes, parts, first.gaps[number] if first.gaps else [0] * len(shapes))
        except ValueError as error:
            raise DamagedCheckpointError(
                f"The optimizer files in {tag.folder} do not fit the parameters {some(shapes, 1)}: {error}. "
                "Are they all from one save?"
            ) from error

    stale = [path.name for rank, path in sorted(present.items()) if rank >= ranks]
    notes = [f"Ignored {some(stale, 2)}, left by an earlier save with more than {ranks} ranks."] if stale else []
    if first.stage > 1 and _lacks_frozen(state) and not any("lora_" in name for name in trained):
        notes.append("This was saved with exclude_frozen_parameters, so any frozen weights are not in it.")
    return Weights(frozen | trained, {"ranks": ranks, "stage": first.stage}, notes)


def _lacks_frozen(state: dict[str, Any]) -> bool:
    """Whether `exclude_frozen_parameters` was on. Below stage 2, nothing records that."""
    return state.get("frozen_param_shapes", {}) is None


def _shapes(shapes: Mapping[str, Any]) -> zero.Shapes:
    return {name: natural_shape(shape) for name, shape in shapes.items()}


def _frozen_parameters(first: TorchArchive, paths: Sequence[Path]) -> dict[str, LazyTensor]:
    """In stage 3 they are cut like the others, but each piece is a tensor of its own in its rank's model file."""
    shapes = _shapes(first.root.get("frozen_param_shapes") or {})
    if not shapes:
        for_each(_require_finished, paths, near=first.file.path)
        return {}

    widths = {name: zero.piece_size(shape, len(paths)) for name, shape in shapes.items()}
    collector = TileCollector()
    for rank, path in enumerate(paths):
        archive = open_archive(path)
        with parsing(path):
            fragments = archive.root["frozen_param_fragments"]
            for name, width in widths.items():
                if (piece := archive.tensor(fragments[name], name)).shape != (width,):
                    raise DamagedCheckpointError(f"{path} holds {piece.size:,} values of {name} instead of {width:,}.")
                collector.add(name, (range(rank * width, (rank + 1) * width),), piece)
    return {
        name: zero.unpadded(collector.take(name).joined((width * len(paths),)), shapes[name])
        for name, width in widths.items()
    }


def _require_finished(path: Path) -> None:
    """Without parsing it, where it ends as a zip archive does."""
    file = File.at(path)
    if file.size < END.size or not file.read(file.size - END.size, END.size).startswith(END_MAGIC):
        open_archive(path)


def _state_dict(tag: Tag, parameters: Tensors) -> tuple[Tensors, list[str]]:
    """The model file's state dict, with `parameters` in place of its rounded or empty entries under all their names."""
    state = tag.model.root
    saved = {
        _plain(name): tag.model.tensor(value, name) for name, value in state["module"].items() if tensor_record(value)
    }
    parameters = {_plain(name): tensor for name, tensor in parameters.items()}
    owners = {_plain(alias): _plain(name) for alias, name in (state.get("shared_params") or {}).items()}
    buffers = set(map(_plain, state.get("buffer_names", ())))
    # `shared_params` misses a module that one parent holds twice, but both names then have the same stored bytes.
    claims = Counter(saved[name] for name in parameters if name in saved)
    by_storage = {saved[name]: name for name in parameters if name in saved and claims[saved[name]] == 1}

    tensors: dict[str, LazyTensor] = {}
    lost = []
    for name, tensor in saved.items():
        owner = name if name in parameters else by_storage.get(tensor, owners.get(name, name))
        if owner in parameters:
            tensors[name] = parameters[owner]
        elif owner not in saved:
            continue  # the second name of a frozen parameter that was excluded from the save
        elif tag.has_partitioned_parameters and not tensor.size and name not in buffers:
            lost.append(name)
        else:
            tensors[name] = tensor
    if lost and not _lacks_frozen(state):
        raise DamagedCheckpointError(
            f"No file in {tag.folder} has the values of {some(lost)}: they were neither frozen nor in the optimizer."
        )
    others = [name for name, value in state["module"].items() if not tensor_record(value)]
    return tensors | parameters, [f"Left out {some(others)}: not tensors."] if others else []


def _plain(name: str) -> str:
    return name.replace(HIDDEN_WRAPPER, "")
