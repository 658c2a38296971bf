"""Megatron Core's `torch_dist` checkpoints: DCP folders with Megatron's own names and fused layers."""

import re
from pathlib import Path
from typing import Any

from ...core.errors import DamagedCheckpointError, OptionError, UnsupportedCheckpointError, parsing, some
from ...core.model import Checkpoint
from ...formats.inert_pickle import Instance
from ...formats.json_file import read_json
from ...formats.torch_reader import open_archive
from ..candidates import OPTIMIZER_STATE
from ..hints import Hints
from ..steps import read_pointer
from .dcp_folder import DcpFolder, is_dcp
from .megatron_layout import MODEL_TYPES, check_arguments, to_transformers

TRACKER, DESCRIPTION, COMMON = "latest_checkpointed_iteration.txt", "metadata.json", "common.pt"
COMMON_ENTRY = "common_state/shard_0_1"  # takes the place of common.pt in newer releases
ITERATION = re.compile(r"iter_\d{7,}|release")
VERL_FOLDER = "dist_ckpt"
EXPERT = re.compile(r"\.(experts|shared_experts|router)\.")


def read(path: Path, hints: Hints) -> Checkpoint | None:
    if (inner := _locate(path)) is None:
        return None
    _require_torch_dist(inner)
    folder = DcpFolder(inner)
    names = [name for name in folder.shapes if not OPTIMIZER_STATE.search(name) and "._extra_state" not in name]
    if experts := list(filter(EXPERT.search, names)):
        raise UnsupportedCheckpointError(f"{inner} is a Megatron MoE model ({experts[0]}), which is not supported.")

    is_part = inner.name == VERL_FOLDER or (ITERATION.fullmatch(inner.name) and (inner.parent / TRACKER).exists())
    model = hints.model({}, inner, *([inner.parent / "huggingface", inner.parent] if is_part else []))
    if model.config is None:
        raise OptionError(f"{inner} is a Megatron checkpoint, which has no config. Give one with --config PATH_OR_ID.")
    if model.setting("model_type") not in MODEL_TYPES:
        raise UnsupportedCheckpointError(
            f"Megatron checkpoints are read as {some(MODEL_TYPES, 4)}, not as {model.setting('model_type')}."
        )

    common = _common(folder)
    arguments = common["args"].attributes if isinstance(common.get("args"), Instance) else {}
    tensors = {name.removeprefix("module."): folder.tensor(name) for name in names}
    check_arguments(model, arguments)
    model = to_transformers(model, tensors)
    if any(map(OPTIMIZER_STATE.search, folder.shapes)):
        model = model.noting("Left out the optimizer's state.")
    sizes = {"tp": "tensor_model_parallel_size", "pp": "pipeline_model_parallel_size"}
    return Checkpoint(
        "megatron",
        model,
        parallelism={"ranks": folder.ranks}
        | {axis: arguments[key] for axis, key in sizes.items() if type(arguments.get(key)) is int},
        folder=inner.parent if inner.name == VERL_FOLDER else inner,
        step=step if type(step := common.get("iteration")) is int else None,
    )


def _locate(path: Path) -> Path | None:
    # verl's runs have a tracker of the same name, but no such folders.
    if (path / TRACKER).is_file() and any(ITERATION.fullmatch(entry.name) for entry in path.iterdir()):
        with parsing(path / TRACKER):
            text = read_pointer(path / TRACKER)
            latest = path / (text if text == "release" else f"iter_{int(text):07}")
        if not latest.is_dir():
            raise DamagedCheckpointError(f"{latest} is missing, though {TRACKER} names it. Give another iteration.")
        return latest
    return next(filter(_is_megatron, (path, path / VERL_FOLDER, path / "actor" / VERL_FOLDER)), None)


def _is_megatron(folder: Path) -> bool:
    if ITERATION.fullmatch(folder.name) and ((folder.parent / TRACKER).exists() or any(folder.glob("mp_rank_*/"))):
        return True
    return ((folder / COMMON).is_file() and is_dcp(folder)) or _backend(folder) is not None


def _backend(folder: Path) -> Any:
    """What metadata.json says wrote the shards. Many programs write a file of that name."""
    try:
        return read_json(folder / DESCRIPTION).get("sharded_backend")
    except DamagedCheckpointError:
        return None


def _require_torch_dist(folder: Path) -> None:
    backend = "torch" if any(folder.glob("mp_rank_*")) else _backend(folder)
    if backend is None:
        raise DamagedCheckpointError(
            f"{folder} has no readable {DESCRIPTION}. Its save did not finish, or its format is not torch_dist."
        )
    if backend != "torch_dist":
        raise UnsupportedCheckpointError(
            f"{folder} is in Megatron's {backend} format, which is not supported. "
            "Save it again with --ckpt-format torch_dist."
        )


def _common(folder: DcpFolder) -> dict[str, Any]:
    """The values that are not sharded. The run's arguments among them can change what the tensors mean."""
    with parsing(folder.path / COMMON):
        is_entry = COMMON_ENTRY in folder.keys
        return {**(folder.value(COMMON_ENTRY)[0] if is_entry else open_archive(folder.path / COMMON).root)}
