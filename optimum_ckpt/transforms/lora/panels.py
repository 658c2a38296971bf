"""The right factor of a product, laid out for the kernel. Every block of a weight needs it, so threads share it."""

import threading
import weakref

import numpy as np

from ...core import boxes
from ...core.pages import fresh_pages
from ...core.tensors import LazyTensor

GRAIN = 64  # columns; a multiple of the kernel's panel width on every CPU
MOST_UNSHARED = 1 << 18  # elements of a factor that one thread holds
MOST_SHARED = 1 << 23  # enough for rank 256 on 32,768 inputs; a larger factor is read again for each block

_lock = threading.Lock()
_latest: dict[int, np.ndarray] = {}  # by id: the factor in use and the one before it, for as long as they live


def most_columns(factor: LazyTensor) -> int:
    """How many `panels_of` may be asked for at a time."""
    rank, columns = factor.shape
    return columns if factor.size <= MOST_SHARED else max(1, MOST_UNSHARED // rank // GRAIN) * GRAIN


def panels_of(factor: LazyTensor, columns: range) -> np.ndarray:
    """Panels that begin with `columns`, which start at a multiple of `GRAIN`."""
    if not MOST_UNSHARED < factor.size <= MOST_SHARED:
        return _packed(factor, columns)
    with _lock:
        if (panels := _latest.get(id(factor))) is None:
            for older in list(_latest)[:-1]:
                _latest.pop(older, None)
            panels = _latest[id(factor)] = _packed(factor, range(factor.shape[1]))
            weakref.finalize(factor, _latest.pop, id(factor), None)
    return panels[columns.start // panels.shape[2] :]


def _packed(factor: LazyTensor, columns: range) -> np.ndarray:
    from .merge_kernels import TILE_COLUMNS, aligned_zeros, pack

    size = factor.shape[0] * (len(columns) + -len(columns) % TILE_COLUMNS)
    memory = fresh_pages(4 * size).view(np.float32) if size > MOST_UNSHARED else aligned_zeros(size)
    panels = memory.reshape(-1, factor.shape[0], TILE_COLUMNS)
    for box in boxes.split((range(factor.shape[0]), columns), MOST_UNSHARED, (1, len(columns))):
        pack(factor.read(box), box[0].start, panels)
    return panels
