"""Tiles in 24 bytes each. Hundreds of ranks times thousands of tensors would not fit in memory as objects."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from ...core.boxes import Box, Shape, covers_once, shape_of, whole
from ...core.dtypes import DType
from ...core.files import File, Storage, Stored
from ...core.tensors import LazyTensor, Tiled, tile

PLACE = struct.Struct("<qq")  # a storage's start, and its CRC or 0
MAX_CUT_AXES = 5  # checking a cover takes twice as long for each

Tile = tuple[Box, Stored]


class Form(NamedTuple):
    """All about a tile but where its storage starts. A rank's pieces of tensors of one shape have the same."""

    box: Box
    file: File
    nbytes: int
    dtype: DType
    shape: Shape
    offset: int
    strides: Shape


@dataclass(frozen=True)
class PackedTiles(Sequence[Tile]):
    forms: tuple[Form, ...]
    places: bytes

    def __len__(self) -> int:
        return len(self.forms)

    def __getitem__(self, number: Any) -> Any:
        box, file, nbytes, dtype, shape, offset, strides = self.forms[number]
        start, crc = PLACE.unpack_from(self.places, number * PLACE.size)
        return box, Stored(dtype, shape, Storage(file, start, nbytes, crc or None), offset, strides)

    def without_copies(self) -> tuple["PackedTiles", list[tuple[Stored, Stored]]]:
        """The first tile of each box, and that tile with each later one that the CRCs do not show to be equal."""
        places = list(PLACE.iter_unpack(self.places))
        firsts: dict[Box, int] = {}
        doubtful = []
        for number, form in enumerate(self.forms):
            if (first := firsts.setdefault(form.box, number)) != number:
                crc = places[number][1]
                if not crc or (crc, form[2:]) != (places[first][1], self.forms[first][2:]):
                    doubtful.append((self[first][1], self[number][1]))
        if len(firsts) == len(self):
            return self, []
        kept = firsts.values()
        return PackedTiles(tuple(self.forms[n] for n in kept), b"".join(PLACE.pack(*places[n]) for n in kept)), doubtful

    def joined(self, shape: Shape) -> LazyTensor:
        """As `tile`, which raises ValueError unless they cover `shape` exactly once."""
        if _is_plain_cover(shape, tuple([(form.box, form.shape, form.dtype.name) for form in self.forms])):
            return Tiled(self.forms[0].dtype, shape, self)
        return tile(shape, self)


@lru_cache(maxsize=32)  # layers repeat the same few
def _is_plain_cover(shape: Shape, tiles: tuple[tuple[Box, Shape, str], ...]) -> bool:
    """Whether `tile` would accept them, and keep them all."""
    spans = (enumerate(zip(box, whole(shape), strict=False)) for box, own, _ in tiles if 0 not in own)
    cut_axes = {axis for each in spans for axis, (span, full) in each if span != full}
    if len(cut_axes) > MAX_CUT_AXES:
        raise ValueError(f"the pieces cut it along more than {MAX_CUT_AXES} axes")
    fit = all(shape_of(box) == own and len(own) == len(shape) and 0 not in own for box, own, _ in tiles)
    dtypes = {dtype for _, _, dtype in tiles}
    return fit and len(tiles) > 1 and len(dtypes) == 1 and covers_once(shape, [box for box, _, _ in tiles])


class TileCollector:
    """Gathers the tiles of named tensors, in any order."""

    def __init__(self) -> None:
        self._forms: dict[Form, Form] = {}
        self._tiles: dict[str, tuple[list[Form], bytearray]] = {}

    def add(self, name: str, box: Box, tensor: Stored) -> None:
        if name not in self._tiles:
            self._tiles[name] = [], bytearray()
        forms, places = self._tiles[name]
        storage = tensor.storage
        form = Form(box, storage.file, storage.nbytes, tensor.dtype, tensor.shape, tensor.offset, tensor.strides)
        forms.append(self._forms.setdefault(form, form))
        places += PLACE.pack(storage.start, storage.crc or 0)

    def take(self, name: str) -> PackedTiles:
        forms, places = self._tiles.pop(name, ((), b""))
        return PackedTiles(tuple(forms), bytes(places))
