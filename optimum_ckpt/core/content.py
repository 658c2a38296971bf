"""The content of a file: the bytes of tensors, end to end."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .boxes import Box
from .dtypes import UINT8
from .tensors import LazyTensor, View, read_each


def join_bytes(parts: Iterable[LazyTensor]) -> LazyTensor:
    filled = tuple(part for part in parts if part.size)
    return Content(UINT8, (sum(part.nbytes for part in filled),), filled)


@dataclass(frozen=True)
class Content(LazyTensor):
    """Unlike `Tiled`, it keeps no object for a part. A large MoE has over 100,000 of them."""

    parts: tuple[LazyTensor, ...]

    @property
    def children(self) -> Sequence[LazyTensor]:
        return self.parts

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum([0, *(part.nbytes for part in self.parts)])

    def read_into(self, box: Box, out: np.ndarray) -> None:
        (span,), reads = box, []
        first, last = bisect_right(self._starts, span.start) - 1, bisect_left(self._starts, span.stop)
        edges = self._starts[first : last + 1].tolist()
        for part, start, stop in zip(self.parts[first:last], edges, edges[1:], strict=False):
            low, high = max(start, span.start), min(stop, span.stop)
            target = out[low - span.start : high - span.start]
            reads.append((_Bytes(UINT8, (stop - start,), part), (range(low - start, high - start),), target))
        read_each(reads)


@dataclass(frozen=True)
class _Bytes(View):
    def read_into(self, box: Box, out: np.ndarray) -> None:
        carrier = self.source.dtype.carrier
        first, skipped = divmod(box[0].start, carrier.itemsize)
        if not skipped and out.size % carrier.itemsize == 0 and (values := out.view(carrier)).flags.aligned:
            self.source.read_flat_into(first, values)
        else:
            values = np.empty(-(-(skipped + out.size) // carrier.itemsize), carrier)
            self.source.read_flat_into(first, values)
            out[...] = values.view(np.uint8)[skipped : skipped + out.size]
