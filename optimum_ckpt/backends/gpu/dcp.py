"""torch.distributed.checkpoint (DCP), as FSDP, accelerate, Trainer and Lightning use it."""

import re
from pathlib import Path
from typing import Any

from ...core.errors import CheckpointNotFoundError, some
from ...core.model import Checkpoint
from ...core.remote import for_each
from ...formats.torch_reader import open_archive
from ..candidates import Kind, choose
from ..hints import Hints
from ..single_file import LIGHTNING_KEY
from ..steps import trainer_state
from .dcp_folder import METADATA, DcpFolder, is_dcp

MODEL_FOLDER = re.compile(r"pytorch_model_fsdp_\d+|model")


def read(path: Path, hints: Hints) -> Checkpoint | None:
    if path.is_file() and (path.name.endswith(METADATA) or path.suffix == ".distcp"):
        path = path.parent
    if (inner := path if is_dcp(path) else _model_folder_in(path)) is None:
        return None
    outer = inner.parent if MODEL_FOLDER.fullmatch(inner.name) else inner

    folder, progress = DcpFolder(inner), _progress(inner, outer)
    names = {keys: name for name, keys in folder.keys.items()}
    kinds = {keys: _kind(folder, name) for keys, name in names.items()}
    choice = choose(kinds, hints.weights, inner, lightning=LIGHTNING_KEY in progress)
    opened = for_each(lambda keys: folder.tensor(names[keys]), choice.keys.values(), near=inner)
    tensors = dict(zip(choice.keys, opened, strict=True))
    step = folder.value(names[choice.step]) if choice.step else progress.get("global_step")
    return Checkpoint(
        "dcp",
        hints.model(tensors, inner, outer).noting(*choice.notes),
        parallelism={"ranks": folder.ranks},
        replicas=folder.replicas,
        folder=outer,
        step=step if type(step) is int else None,
    )


def _model_folder_in(path: Path) -> Path | None:
    folders = [each for each in sorted(path.glob("*model*")) if MODEL_FOLDER.fullmatch(each.name) and is_dcp(each)]
    if len(folders) > 1:
        raise CheckpointNotFoundError(
            f"{path} holds several models ({some(folder.name for folder in folders)}). Give one as SOURCE."
        )
    return folders[0] if folders else None


def _kind(folder: DcpFolder, name: str) -> Kind:
    if name not in folder.shapes:
        return Kind.OTHER
    return Kind.ARRAY if folder.shapes[name] else Kind.SCALAR


def _progress(inner: Path, outer: Path) -> dict[str, Any]:
    """What Lightning or Trainer recorded beside the shards."""
    if (inner / "meta.pt").exists():
        return root if isinstance(root := open_archive(inner / "meta.pt").root, dict) else {}
    return trainer_state(outer) or {}
