"""Folders written by `save_pretrained`: a model in one file or indexed shards, and PEFT adapters."""

from dataclasses import replace
from pathlib import Path

from ..core.errors import DamagedCheckpointError, OptionError, parsing, some
from ..core.files import inside
from ..core.model import DEFAULT_ADAPTER, Checkpoint, Model, Tensors
from ..formats.json_file import read_json
from ..formats.torch_reader import tensor_record
from ..formats.weight_files import ADAPTER_CONFIG_NAME, WEIGHT_FORMATS, open_weights, read_weights
from .hints import Hints
from .single_file import read_file
from .steps import STATE_NAME


def read(path: Path, hints: Hints) -> Checkpoint | None:
    entry_point = _entry_point(path, hints)
    if entry_point and entry_point.suffix != ".json" and (hints.weights or not _is_flat(entry_point)):
        is_file_choice = hints.weights in (entry_point.name, entry_point.stem)
        return read_file(entry_point, replace(hints, weights=None) if is_file_choice else hints)
    tensors = entry_point and (_indexed_tensors if entry_point.suffix == ".json" else read_weights)(entry_point)
    if hints.weights and tensors:
        raise OptionError(f"--weights does not apply: {path} holds one set of weights.")
    folders = {DEFAULT_ADAPTER: path}
    if tensors is None and path.is_dir():
        folders |= {config.parent.name: config.parent for config in _named_adapter_configs(path)}
    adapters = {name: adapter for name, folder in folders.items() if (adapter := _adapter(folder))}
    if tensors is None and not adapters:
        return None
    return Checkpoint("huggingface", hints.model(tensors or {}, path), adapters, folder=path)


def _entry_point(folder: Path, hints: Hints) -> Path | None:
    """The weights file or the index that transformers would load."""
    for weights in WEIGHT_FORMATS.values():
        if not (present := weights.files_in(folder, adapter=False)):
            continue
        if present[0].name != weights.name:
            return folder / weights.index_name
        # accelerate numbers every model after the first, and an EMA copy is often the second.
        files = [present[0], *sorted(folder.glob(f"{weights.stem}_[0-9]{weights.extension}"))]
        chosen = [file for file in files if len(files) == 1 or hints.weights in (file.name, file.stem)]
        if not chosen:
            names = some((file.stem for file in files), 10)
            raise OptionError(f"{folder} holds several sets of weights ({names}). Choose one with --weights NAME.")
        return chosen[0]
    return None


def _is_flat(path: Path) -> bool:
    """Whether it holds tensors alone. People also save a whole training state under these names."""
    if path.suffix == ".safetensors":
        return True
    content = open_weights(path)
    return isinstance(content, dict) or (
        isinstance(content.root, dict) and all(map(tensor_record, content.root.values()))
    )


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
    return [config for config in configs if not config.with_name(STATE_NAME).exists()]


def _adapter(folder: Path) -> Model | None:
    for weights in WEIGHT_FORMATS.values():
        if (folder / weights.adapter_name).exists():
            return Model(read_weights(folder / weights.adapter_name), read_json(folder / ADAPTER_CONFIG_NAME))
    return None
