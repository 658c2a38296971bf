"""Backends recognise a checkpoint and describe it as lazy tensors. They read metadata and move no weights."""

from collections.abc import Callable
from pathlib import Path

from ..core.errors import CheckpointNotFoundError, parsing, some
from ..core.model import Checkpoint
from . import huggingface, neuron
from .hints import Hints

# A backend returns None for a path that is not in its format. Shards come first: the plain weights that may lie
# beside them are an earlier consolidation or a rounded copy.
BACKENDS: tuple[Callable[[Path, Hints], Checkpoint | None], ...] = (
    neuron.read,
    huggingface.read,
)


def read_checkpoint(path: Path, hints: Hints) -> Checkpoint:
    with parsing(path):
        for backend in BACKENDS:
            if (checkpoint := backend(path, hints)) is not None:
                return checkpoint
        inner = sorted(entry.name for entry in path.iterdir() if entry.is_dir()) if path.is_dir() else []
    advice = f" Did you mean one of its folders ({some(inner)})?" if inner else ""
    raise CheckpointNotFoundError(f"{path} holds no checkpoint in a format that optimum-ckpt reads.{advice}")
