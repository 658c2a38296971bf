"""Folders written by `save_pretrained`: a model in one file or indexed shards, and PEFT adapters."""

from pathlib import Path

from ..core.errors import DamagedCheckpointError, parsing, some
from ..core.files import inside
from ..core.model import DEFAULT_ADAPTER, Checkpoint, Model, Tensors
from ..formats.json_file import read_json
from ..formats.weight_files import ADAPTER_CONFIG_NAME, WEIGHT_FORMATS, read_weights
from .hints import Hints


def read(path: Path, hints: Hints) -> Checkpoint | None:
    tensors = _model_tensors(path)
    folders = {DEFAULT_ADAPTER: path}
    if tensors is None and path.is_dir():
        folders |= {config.parent.name: config.parent for config in _named_adapter_configs(path)}
    adapters = {name: adapter for name, folder in folders.items() if (adapter := _adapter(folder))}
    if tensors is None and not adapters:
        return None
    return Checkpoint("huggingface", hints.model(tensors or {}, path), adapters, folder=path)


def _model_tensors(folder: Path) -> Tensors | None:
    for weights in WEIGHT_FORMATS.values():
        if present := weights.files_in(folder, adapter=False):
            if present[0].name == weights.name:
                return read_weights(present[0])
            return _indexed_tensors(folder / weights.index_name)
    return None


def _indexed_tensors(index: Path) -> Tensors:
    with parsing(index):
        places = read_json(index)["weight_map"]
        shards = {file: read_weights(inside(index.parent, file)) for file in sorted(set(places.values()))}
    if absent := [name for name, file in places.items() if name not in shards[file]]:
        raise DamagedCheckpointError(f"{index.parent / places[absent[0]]} lacks {some(absent)}, which its index lists.")
    # transformers also loads what a shard holds beyond the index.
    return {
        name: tensor
        for file, shard in shards.items()
        for name, tensor in shard.items()
        if places.get(name, file) == file
    }


def _named_adapter_configs(folder: Path) -> list[Path]:
    """Those of adapters saved under their own names. A folder with a Trainer's state is a step of a run instead."""
    configs = sorted(folder.glob(f"[!.]*/{ADAPTER_CONFIG_NAME}"))
    return [config for config in configs if not config.with_name("trainer_state.json").exists()]


def _adapter(folder: Path) -> Model | None:
    for weights in WEIGHT_FORMATS.values():
        if (folder / weights.adapter_name).exists():
            return Model(read_weights(folder / weights.adapter_name), read_json(folder / ADAPTER_CONFIG_NAME))
    return None
