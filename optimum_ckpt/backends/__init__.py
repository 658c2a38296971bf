"""Backends recognise a checkpoint and describe it as lazy tensors. They read metadata and move no weights."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ..core.errors import CheckpointNotFoundError, DamagedCheckpointError, OptionError, parsing, some
from ..core.model import Checkpoint
from . import huggingface, neuron, single_file
from .gpu import dcp, dcp_safetensors, deepspeed, dtensor, megatron
from .hints import Hints
from .steps import RAY_INNER_NAME, list_steps

# A backend returns None for a path that is not in its format. Shards come first: the plain weights that may lie
# beside them are an earlier consolidation or a rounded copy.
BACKENDS: dict[str, Callable[[Path, Hints], Checkpoint | None]] = {
    "neuron": neuron.read,
    "megatron": megatron.read,
    "dcp": dcp.read,
    "dcp-safetensors": dcp_safetensors.read,
    "deepspeed": deepspeed.read,
    "dtensor": dtensor.read,
    "huggingface": huggingface.read,
    "file": single_file.read,
}
HOLD_SEVERAL = ("dcp", "dcp-safetensors", "huggingface", "file")
RAY_INNER_NAMES = (RAY_INNER_NAME, f"{RAY_INNER_NAME}.ckpt")  # the second is Lightning's


def read_checkpoint(path: Path, hints: Hints) -> Checkpoint:
    if path.suffix.lower() == ".json" and path.is_file():  # a config or an index stands for its folder
        path = path.parent
    inner = [path / name for name in RAY_INNER_NAMES if path.is_dir() and (path / name).exists()]
    for place, known in ((path, hints), *((place, replace(hints, outer=(path, *hints.outer))) for place in inner)):
        for name, backend in BACKENDS.items():
            try:
                with parsing(place):
                    checkpoint = backend(place, known)
            except DamagedCheckpointError as error:
                error.format = name
                raise
            if checkpoint is None:
                continue
            if hints.weights is not None and name not in HOLD_SEVERAL:
                raise OptionError(f"--weights does not apply: a {name} checkpoint holds one set of weights.")
            return checkpoint
    raise CheckpointNotFoundError(f"{path} holds no checkpoint in a format that optimum-ckpt reads.{_advice(path)}")


def _advice(path: Path) -> str:
    if steps := list_steps(path):
        return f" It is a run: name a step, such as {steps[-1].path.name}, or let `ckpt export` choose."
    folders = sorted(entry.name for entry in path.glob("[!.]*") if entry.is_dir())
    return f" Did you mean one of its folders ({some(folders)})?" if folders else ""
