"""DCP's metadata files. They have a record for every chunk on every rank, so only what is needed of each is kept."""

import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ...core.boxes import Shape
from ...core.errors import UnsupportedCheckpointError, parsing
from ...core.files import File
from ...core.names import MAX_NAME_LENGTH, require_plain_names
from ...formats.inert_pickle import Global, unpickle
from ..candidates import OPTIMIZER_STATE, Keys
from ..ranks import natural_shape

PACKAGE = "torch.distributed.checkpoint"
DATA_FILE = re.compile(r"__(\d{1,7})_\d+\.distcp")
MAX_BYTES = 2 << 30

Chunk = tuple[Shape, Shape]  # offsets and sizes


class Item(NamedTuple):
    """Where one `torch.save` archive lies."""

    file: str
    start: int
    size: int


class Layout(NamedTuple):
    dtype: Global
    shape: Shape
    chunks: list[Chunk]


@dataclass
class Metadata:
    path: Path
    keys: dict[str, Keys] = field(default_factory=dict)  # every entry's place in the state dict that was saved
    tensors: dict[str, Layout] = field(default_factory=dict)
    items: dict[str, dict[Shape | None, Item]] = field(default_factory=dict)  # by name and offsets; no optimizer's
    file_sizes: dict[str, int] = field(default_factory=dict)  # the least that each file must have


def read_metadata(path: Path, shared: dict[Any, Any]) -> Metadata:
    """`shared` makes equal shapes and chunks one object, within this file and across files."""
    metadata = Metadata(path)
    if (size := File.at(path).size) > MAX_BYTES:
        raise UnsupportedCheckpointError(f"{path} has {size:,} bytes, more than the {MAX_BYTES >> 30} GiB allowed.")

    def chunk(state: dict[str, Any]) -> Chunk:
        pair = natural_shape(state["offsets"]), natural_shape(state["sizes"])
        return shared.setdefault(pair, pair)

    @cache
    def kept_name(name: str) -> str | None:
        return None if len(name) <= MAX_NAME_LENGTH and OPTIMIZER_STATE.search(name) else name

    def index(state: dict[str, Any]) -> tuple[str, Shape | None] | None:
        if (name := kept_name(_key(state["fqn"]))) is None:
            return None
        offsets = None if state.get("offset") is None else natural_shape(state["offset"])
        return name, shared.setdefault(offsets, offsets)

    def item(state: dict[str, Any]) -> Item:
        if transforms := state.get("transform_descriptors"):
            raise UnsupportedCheckpointError(
                f"{path.parent} is compressed or encoded ({_key(transforms[0]):.40}), which is not "
                "supported. Load it in torch and save it again without extensions."
            )
        found = Item(_key(state["relative_path"]), int(state["offset"]), int(state["length"]))
        if found.start + found.size > metadata.file_sizes.get(found.file, -1):
            metadata.file_sizes[found.file] = found.start + found.size
        return found

    compact: dict[str, Any] = {
        f"{PACKAGE}.metadata.ChunkStorageMetadata": chunk,
        f"{PACKAGE}.metadata.MetadataIndex": index,
        f"{PACKAGE}.filesystem._StorageInfo": item,
        f"{PACKAGE}.planner.WriteItem": lambda state: None,  # Megatron also stores every rank's plan
    }
    with parsing(path):
        root = unpickle(path.read_bytes(), compact=compact)[0].attributes
        paths = root.get("planner_data") or {}
        for name, entry in root["state_dict_metadata"].items():
            metadata.keys[name] = tuple(map(_key, paths.get(name, (name,))))
            if not entry.name.endswith(".BytesStorageMetadata"):
                metadata.tensors[name] = _layout(entry.attributes)
        require_plain_names(metadata.tensors)
        if sum(len(layout.chunks) for layout in metadata.tensors.values()) > size:  # entries can share one record
            raise ValueError("it lists more chunks than it has bytes")
        root["storage_data"].pop(None, None)
        for (name, offsets), place in root["storage_data"].items():
            metadata.items.setdefault(name, {})[offsets] = place
    return metadata


def _layout(state: dict[str, Any]) -> Layout:
    properties = state["properties"].state
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    return Layout(dtype, natural_shape(state["size"]), state["chunks"])


def _key(key: Any) -> str:
    return key if isinstance(key, str) else f"{key:d}"
