"""Reads a matrix that is stored column by column, as `torch.save` leaves a transposed one.

A few of its rows are scattered over all its storage. So rows are fetched in tall bands, whose tiles the workers share.
"""

import threading
from collections.abc import Callable

import numpy as np

from . import boxes
from .boxes import Box, Shape
from .pages import fresh_pages
from .pooled import pooled

TILE_BYTES = 2 << 20
TILES_PER_BAND = 16
LEAST_ELEMENTS = 1 << 14
LINE = 32  # 16-bit elements

BoxReader = Callable[[Box, np.ndarray], None]


def is_transposed(shape: Shape, strides: Shape) -> bool:
    return len(shape) == 2 and strides[0] == 1 < shape[0] <= strides[1] and shape[0] * shape[1] >= LEAST_ELEMENTS


def read_transposed(read: BoxReader, identity: object, shape: Shape, box: Box, out: np.ndarray) -> None:
    """Fills `out` with `box` of the matrix that `read` reads. Equal matrices have an equal `identity`."""
    most = TILE_BYTES // out.itemsize
    height = min(shape[0], most // 2, max(LINE, most * TILES_PER_BAND // shape[1]))
    grain = height, most // _pitch(height)
    places = list(boxes.split(boxes.aligned(box, grain, shape), 1, grain))
    first = box[0].start % height * len(places) // height  # so that the workers in one band fetch different tiles
    for place in places[first:] + places[:first]:
        part = boxes.intersect(place, box)
        _tile(identity, place).read_into(boxes.relative(part, place), out[boxes.index(boxes.relative(part, box))], read)


def _pitch(rows: int) -> int:
    """An odd number of cache lines. Columns that lie a power of two apart compete for the same few."""
    return (-(-rows // LINE) | 1) * LINE


class _Tile:
    """Its memory goes to the next one, as fresh pages cost as much as filling them."""

    def __init__(self, identity: object, place: Box) -> None:
        self._place, self._lock, self._spares = place, threading.Lock(), _spares()
        try:
            self._memory = self._spares.pop()
        except IndexError:
            self._memory = fresh_pages(TILE_BYTES)
        self._values: np.ndarray | None = None

    def read_into(self, box: Box, out: np.ndarray, read: BoxReader) -> None:
        with self._lock:
            if self._values is None:
                rows, columns = boxes.shape_of(self._place)
                values = np.ndarray((columns, _pitch(rows)), out.dtype, self._memory)[:, :rows].T
                read(self._place, values)
                self._values = values
        out[...] = self._values[boxes.index(box)]

    def __del__(self) -> None:
        self._spares.append(self._memory)


_spares: Callable[[], list[np.ndarray]] = pooled(list, 1)
_tile = pooled(_Tile, 2 * TILES_PER_BAND)
