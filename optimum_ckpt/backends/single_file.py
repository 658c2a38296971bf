"""One file of weights: a Lightning checkpoint, whatever `torch.save` wrote, or a lone safetensors file."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..core.errors import CheckpointError, CheckpointNotFoundError, UnsupportedCheckpointError, parsing, some
from ..core.files import File
from ..core.model import Checkpoint
from ..formats.inert_pickle import Instance
from ..formats.torch_reader import TorchArchive, tensor_record
from ..formats.weight_files import open_weights
from .candidates import Keys, Kind, choose
from .hints import Hints

LIGHTNING_KEY = "pytorch-lightning_version"
WEIGHTS_NAME = re.compile(r"[^.].*\.(ckpt|pt|pth|pth\.tar|bin|safetensors)")
STATE_STEM = re.compile(r"(optim(izer)?|(lr_)?scheduler|scaler|sampler|rng(_state)?|training_args)(_\d+)?")
SHARD_NAME = re.compile(
    r"-\d+-of-(?!0*1\.)\d+\.|[mtp]p_rank_\d|world_size_\d+_rank|fsdp.*_rank\d|^consolidated\.0[1-9]"
)
MAX_DEPTH = 32


def read(path: Path, hints: Hints) -> Checkpoint | None:
    file = _weights_file_in(path) if path.is_dir() else path
    return None if file is None else read_file(file, hints)


def read_file(path: Path, hints: Hints) -> Checkpoint:
    if SHARD_NAME.search(path.name) or path.parent.name.startswith("mp_rank_") or _has_second_part(path):
        raise UnsupportedCheckpointError(
            f"{path} is one shard of a checkpoint, not a whole model. Give the folder that its trainer wrote."
        )
    content = open_weights(path)
    with parsing(path):
        if isinstance(content, TorchArchive):
            return _read_archive(content, hints)
        choice = choose({(name,): Kind.ARRAY for name in content}, hints.weights, path)
        tensors = {name: content[key] for name, (key,) in choice.keys.items()}
    return Checkpoint("safetensors", hints.model(tensors, path.parent).noting(*choice.notes), folder=path.parent)


def _has_second_part(path: Path) -> bool:
    return path.name == "consolidated.00.pth" and path.with_name("consolidated.01.pth").exists()


def _read_archive(archive: TorchArchive, hints: Hints) -> Checkpoint:
    path, leaves = archive.file.path, _leaves(archive.root)
    kinds = {keys: kind for keys, (_, kind) in leaves.items()}
    is_lightning = (LIGHTNING_KEY,) in leaves
    _refuse_if_pickled_module(archive.root, path)
    choice = choose(kinds, hints.weights, path, lightning=is_lightning)
    tensors = {}
    for name, keys in choice.keys.items():
        _refuse_if_pickled_module(leaves[keys][0], path)
        tensors[name] = archive.tensor(leaves[keys][0], name)
    step = leaves[choice.step][0] if choice.step else None
    model = hints.model(tensors, path.parent).noting(*choice.notes)
    return Checkpoint(
        "lightning" if is_lightning else "torch", model, folder=path.parent, step=step if type(step) is int else None
    )


def _weights_file_in(folder: Path) -> Path | None:
    paths = [path for path in sorted(folder.iterdir()) if WEIGHTS_NAME.fullmatch(path.name) and path.is_file()]
    paths = [path for path in paths if not STATE_STEM.fullmatch(path.stem)]
    paths = list({File.at(path).identity: path for path in paths}.values())  # last.ckpt is often a link
    if len(paths := list(filter(_may_hold_weights, paths))) > 1:
        raise CheckpointNotFoundError(
            f"{folder} holds several weight files ({some((path.name for path in paths), 8)}). Give one as SOURCE."
        )
    return paths[0] if paths else None


def _may_hold_weights(path: Path) -> bool:
    """A damaged file may: passing over it could pick an older step."""
    try:
        read_file(path, Hints())
    except CheckpointError as error:
        return not isinstance(error, CheckpointNotFoundError)
    return True


def _leaves(root: Any) -> dict[Keys, tuple[Any, Kind]]:
    """The values in nested dicts and lists. A container that occurs twice is entered once."""
    seen: set[int] = set()

    def walk(outer: Keys, items: dict[Any, Any] | list[Any] | tuple[Any, ...]) -> Iterator[tuple[Keys, Any, Kind]]:
        if id(items) in seen:
            return
        if len(outer) == MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
        seen.add(id(items))
        is_dict = isinstance(items, dict)
        has_tensors = isinstance(items, dict) and any(map(tensor_record, items.values()))
        for number, key in enumerate(items):
            value = items[key] if is_dict else key
            name = str(key) if is_dict and isinstance(key, str | int) else str(number)
            if inner := _contents(value):
                yield from walk((*outer, name), inner)
            elif (kind := _kind(value, has_tensors and "." in name)) != Kind.OTHER or is_dict:
                yield (*outer, name), value, kind

    leaves: dict[Keys, tuple[Any, Kind]] = {}
    for keys, value, kind in walk((), _contents(root) or {}):
        if keys in leaves:
            raise ValueError(f"two entries are called {'.'.join(keys)}")
        leaves[keys] = value, kind
    return leaves


def _contents(value: Any) -> Any:
    if not isinstance(value, Instance):
        return value if isinstance(value, dict | list | tuple) else None
    if value.name == "collections.OrderedDict" and value.args:  # as Python 2 pickled it
        return {key: item for key, item in value.args[0] if isinstance(key, str)}
    return value.items


def _kind(value: Any, is_named_like_a_parameter: bool) -> Kind:
    """Anything that may stand for weights counts as an array, so that it is refused or noted and never just lost."""
    if record := tensor_record(value):
        return Kind.ARRAY if record.args[2] else Kind.SCALAR
    is_suspect = isinstance(value, Instance) and (is_named_like_a_parameter or "._rebuild_" in value.name)
    return Kind.ARRAY if is_suspect or _is_module(value) else Kind.OTHER


def _is_module(value: Any) -> bool:
    return isinstance(value, Instance) and "_parameters" in value.attributes


def _refuse_if_pickled_module(value: Any, path: Path) -> None:
    if _is_module(value):
        raise UnsupportedCheckpointError(
            f"{path} holds a pickled {value.name}, whose code is never run. Save its state_dict() instead."
        )
