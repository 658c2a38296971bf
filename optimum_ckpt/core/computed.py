"""Lazy tensors whose values are calculated from other tensors."""

from abc import abstractmethod
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from . import boxes
from .boxes import Box, Shape
from .tensors import PIECE, LazyTensor


@dataclass(frozen=True)
class Computed(LazyTensor):
    """A kernel. Subclasses compute small, aligned boxes; this class serves every other box from those."""

    @property
    def grain(self) -> Shape:
        """What `compute` needs the edges of its box to be multiples of. `(1, columns)` asks for whole rows."""
        return (1,) * len(self.shape)

    @abstractmethod
    def compute(self, box: Box, out: np.ndarray) -> None:
        """Fills the contiguous array `out` with the values of `box`."""

    def read_into(self, box: Box, out: np.ndarray) -> None:
        for piece in boxes.split(boxes.aligned(box, self.grain, self.shape), PIECE, self.grain):
            wanted = boxes.intersect(piece, box)
            target = out[boxes.index(boxes.relative(wanted, box))]
            if wanted == piece and target.flags.c_contiguous:
                self.compute(piece, target)
            else:
                values = np.empty(boxes.shape_of(piece), out.dtype)
                self.compute(piece, values)
                target[...] = values[boxes.index(boxes.relative(wanted, piece))]


class _Memo:
    def __init__(self) -> None:
        self.partials: dict[int, Future[Any]] = {}
        self.value: np.ndarray | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Memo, ()


@dataclass(frozen=True)
class Reduction(LazyTensor):
    """A small tensor that depends on the whole of `source`, such as a scale or a checksum.

    It is calculated when first read, so the pass that needs it follows while `source` is in the page cache. Threads
    that ask meanwhile share the work. The pieces and their order are fixed, so the value never depends on who asked.
    """

    source: LazyTensor
    _memo: _Memo = field(default_factory=_Memo, init=False, compare=False, repr=False)

    @abstractmethod
    def partial(self, box: Box) -> Any:
        """What one piece of `source` contributes."""

    @abstractmethod
    def combine(self, partials: list[Any]) -> np.ndarray:
        """The value, from the contributions in order."""

    def read_into(self, box: Box, out: np.ndarray) -> None:
        out[...] = self.value()[boxes.index(box)]

    def value(self) -> np.ndarray:
        memo = self._memo
        partials = memo.partials  # taken first: whoever finishes sets the value, and only then drops these
        if memo.value is None:
            pieces = self.source.pieces()
            for number, box in enumerate(pieces):
                if number not in partials and partials.setdefault(number, mine := Future[Any]()) is mine:
                    try:
                        mine.set_result(self.partial(box))
                    except BaseException as error:
                        mine.set_exception(error)
                        raise
            memo.value = self.combine([partials[number].result() for number in range(len(pieces))])
            memo.partials = {}
        return memo.value
