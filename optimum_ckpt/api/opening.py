"""From what the user named to a checked model, with `save_pretrained`'s names."""

from dataclasses import replace
from pathlib import Path

from ..backends import read_checkpoint
from ..backends.hints import Hints
from ..backends.locate import locate
from ..core.compare import identical
from ..core.errors import DamagedCheckpointError, parsing, some
from ..core.model import Checkpoint
from ..formats.weight_files import CONFIG_NAME
from ..transforms.completeness import check_complete
from ..transforms.ties import settle_ties
from .options import Options


def open_checkpoint(path: Path, options: Options) -> Checkpoint:
    hints = Hints(config=None if options.config is None else locate(options.config, weights=False))
    checkpoint = read_checkpoint(path, hints)
    model = checkpoint.model
    if not model.tensors and not checkpoint.adapters:
        raise DamagedCheckpointError(f"{path} holds no tensors.")
    if model.tensors:
        with parsing(Path(CONFIG_NAME)):
            model = check_complete(settle_ties(model))
    return replace(checkpoint, model=model)


def replica_notes(checkpoint: Checkpoint) -> list[str]:
    differing = [
        name
        for name, (first, *others) in checkpoint.replicas.items()
        if not all(identical(first, other) for other in others)
    ]
    if not differing:
        return []
    return [f"Replicas differ between ranks for {some(differing, 2)}; the first rank's copy is used."]
