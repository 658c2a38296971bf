"""A folder that torch.distributed.checkpoint wrote: whether it is whole, and its entries as lazy tensors."""

import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from ...core import boxes
from ...core.boxes import Shape
from ...core.errors import CheckpointError, DamagedCheckpointError, parsing, some
from ...core.files import File, Stored, inside
from ...core.tensors import Constant, LazyTensor
from ...formats.torch_reader import ZipArchive, dtype_of, tensor_record
from ...formats.zip_file import LOCAL_MAGIC
from ..ranks import require_ranks
from .dcp_metadata import DATA_FILE, Item, read_metadata
from .packed_tiles import TileCollector

METADATA = ".metadata"
RANK_METADATA = re.compile(r"__(\d{1,7})\.metadata")


def is_dcp(folder: Path) -> bool:
    names = (path.name for path in folder.iterdir()) if folder.is_dir() else ()
    has_files = any(DATA_FILE.fullmatch(name) or RANK_METADATA.fullmatch(name) for name in names)
    return has_files or _is_dcp_metadata(folder / METADATA)


def _is_dcp_metadata(path: Path) -> bool:
    """Other programs use the name too."""
    return path.is_file() and b".checkpoint." in (file := File.at(path)).read(0, min(file.size, 128))


class DcpFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        shared: dict[Any, Any] = {}
        self._is_per_rank = not (path / METADATA).exists()
        paths = _rank_metadata(path) if self._is_per_rank else [path / METADATA]
        self._parts = [read_metadata(each, shared) for each in paths]
        self.keys = {name: keys for part in self._parts for name, keys in part.keys.items()}
        self.shapes = {name: layout.shape for part in self._parts for name, layout in part.tensors.items()}
        self.replicas: dict[str, Sequence[LazyTensor]] = {}  # met so far; only per-rank saves store them
        self._tiles = TileCollector()

        sizes = {name: size for part in self._parts for name, size in part.file_sizes.items()}
        ranks = {name: int(match[1]) for name in sizes if (match := DATA_FILE.fullmatch(name))}
        self.ranks = max(len(paths), max(ranks.values(), default=0) + 1)
        names = sorted(sizes, key=lambda name: (ranks.get(name, 0), name))
        if lost := [name for name in names if not inside(path, name).exists()]:
            raise DamagedCheckpointError(
                f"{path} lacks {some(lost)} ({self.ranks} ranks saved it). Copy every node's files into it."
            )
        self._files = {name: File.at(path / name) for name in names}
        for name, file in self._files.items():
            file.require(0, sizes[name])

    def tensor(self, name: str) -> LazyTensor:
        shape = self.shapes[name]
        for part in self._parts:
            if (layout := part.tensors.get(name)) is None:
                continue
            with parsing(part.path):
                if layout.shape != shape:
                    raise ValueError(f"{name} has shape {list(layout.shape)} here and {list(shape)} on another rank")
                if 0 in shape:
                    return Constant(dtype_of(layout.dtype), shape, b"")
                for offsets, sizes in layout.chunks:
                    if 0 not in sizes:
                        piece = self._piece(name, part.items[name][offsets], sizes)
                        self._tiles.add(name, _box(offsets, sizes), piece)
        tiles, doubtful = self._tiles.take(name).without_copies()
        for number, pair in enumerate(doubtful):
            self.replicas[f"{name} ({number + 1})" if number else name] = pair
        try:
            return tiles.joined(shape)
        except ValueError as error:
            advice = f"Rank {self.ranks} (__{self.ranks}.metadata) may be missing" if self._is_per_rank else ""
            raise DamagedCheckpointError(
                f"{name} in {self.path} cannot be assembled: {error}. {advice or 'Use another checkpoint'}."
            ) from error

    def value(self, name: str) -> Any:
        """The inert tree of an entry that is not a tensor."""
        return self._archive(next(part.items[name][None] for part in self._parts if name in part.items)).root

    def _piece(self, name: str, item: Item, sizes: Shape) -> Stored:
        archive = self._archive(item)
        if tensor_record(archive.root) is None or (piece := archive.tensor(archive.root, name)).shape != sizes:
            raise self._mismatch(item)
        return piece

    def _archive(self, item: Item) -> ZipArchive:
        file = self._files[item.file]
        try:
            return ZipArchive(file, item.start, item.size)
        except CheckpointError as error:
            if file.read(item.start, len(LOCAL_MAGIC)) == LOCAL_MAGIC:
                raise
            raise self._mismatch(item) from error

    def _mismatch(self, item: Item) -> DamagedCheckpointError:
        return DamagedCheckpointError(
            f"{self.path / item.file} does not hold at byte {item.start:,} the torch.save item that the metadata "
            "lists. It is corrupt, from another save, or in another serialization format."
        )


_box = lru_cache(maxsize=1 << 14)(boxes.box_at)  # layers repeat the same few


def _rank_metadata(folder: Path) -> list[Path]:
    """The files that a save without collectives writes in place of one."""
    names = [path.name for path in folder.iterdir()]
    present = {int(match[1]): folder / name for name in names if (match := RANK_METADATA.fullmatch(name))}
    if not present:
        raise DamagedCheckpointError(
            f"{folder} has no {METADATA} file. Its save did not finish, or a copy left out this hidden file."
        )
    count = 1 + max(*present, 0, *(int(match[1]) for name in names if (match := DATA_FILE.fullmatch(name))))
    return require_ranks(folder, present, count, "__{}.metadata")
