"""Lazy tensors: frozen descriptions that yield any box of their values on demand."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from . import boxes
from .boxes import Box, Shape
from .dtypes import UINT8, DType
from .remote import for_each
from .strided import gather

MAX_PARTS = 1 << 12  # experts, layers or heads in one tensor
PIECE = 1 << 20  # elements handled at once: large enough to hide Python, small enough to stay in the CPU's cache


@dataclass(frozen=True)
class LazyTensor(ABC):
    dtype: DType
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def children(self) -> Sequence["LazyTensor"]:
        """The tensors that this one reads."""
        values = [getattr(self, name) for name in self.__dataclass_fields__]  # `vars` would give each tensor a dict
        return [value for value in values if isinstance(value, LazyTensor)]

    @property
    def remote_file(self) -> object | None:
        """The file, if this is a plain view of one in object storage. Such tensors are read side by side."""
        return None

    @abstractmethod
    def read_into(self, box: Box, out: np.ndarray) -> None:
        """Fills `out`, which may be strided, with the values of a non-empty `box`."""

    def read(self, box: Box | None = None) -> np.ndarray:
        box = boxes.whole(self.shape) if box is None else box
        out = np.empty(boxes.shape_of(box), self.dtype.carrier)
        if out.size:
            self.read_into(box, out)
        return out

    def read_flat_into(self, start: int, out: np.ndarray) -> None:
        """Fills the vector `out` with the values from row-major position `start` on."""
        done = 0
        for box in boxes.flat_boxes(self.shape, start, start + out.size):
            size = boxes.volume(box)
            self.read_into(box, out[done : done + size].reshape(boxes.shape_of(box)))
            done += size

    def pieces(self) -> list[Box]:
        """Boxes that are cheap to hold and make up the tensor in order."""
        return list(boxes.split(boxes.whole(self.shape), PIECE)) if self.size else []

    def window(self, box: Box) -> "LazyTensor":
        shape = boxes.shape_of(box)
        return self if shape == self.shape else Window(self.dtype, shape, self, box)

    def narrow(self, axis: int, start: int, length: int) -> "LazyTensor":
        if not 0 <= start <= start + length <= self.shape[axis]:
            raise ValueError(f"indices {start} to {start + length} lie outside axis {axis} of {list(self.shape)}")
        return self.window(boxes.along(boxes.whole(self.shape), axis, range(start, start + length)))

    def split(self, sizes: Sequence[int], axis: int = 0) -> list["LazyTensor"]:
        if sum(sizes) != self.shape[axis]:
            raise ValueError(f"sizes {list(sizes)} do not add up to axis {axis} of {list(self.shape)}")
        return [self.narrow(axis, stop - size, size) for stop, size in zip(accumulate(sizes), sizes, strict=True)]

    def chunk(self, count: int, axis: int = 0) -> list["LazyTensor"]:
        """`count` equal parts."""
        if not 0 < count <= min(self.shape[axis], MAX_PARTS):
            raise ValueError(f"axis {axis} of {list(self.shape)} cannot have {count} parts")
        return self.split([self.shape[axis] // count] * count, axis)

    def unbind(self) -> list["LazyTensor"]:
        """The entries of the first axis."""
        return [entry.reshape(self.shape[1:]) for entry in self.chunk(self.shape[0])]

    def reshape(self, shape: Shape) -> "LazyTensor":
        if math.prod(shape) != self.size:
            raise ValueError(f"{list(self.shape)} cannot be reshaped to {list(shape)}")
        return self if shape == self.shape else Reshaped(self.dtype, shape, self)

    def permute(self, *axes: int) -> "LazyTensor":
        return Permuted(self.dtype, tuple(self.shape[axis] for axis in axes), self, axes)


@dataclass(frozen=True)
class Constant(LazyTensor):
    """A few values held in memory, such as a file's header."""

    data: bytes

    @staticmethod
    def of_bytes(data: bytes) -> "Constant":
        return Constant(UINT8, (len(data),), data)

    def read_into(self, box: Box, out: np.ndarray) -> None:
        out[...] = np.frombuffer(self.data, self.dtype.carrier).reshape(self.shape)[boxes.index(box)]


@dataclass(frozen=True)
class View(LazyTensor):
    """The values of `source`, arranged otherwise."""

    source: LazyTensor

    @property
    def remote_file(self) -> object | None:
        return self.source.remote_file


@dataclass(frozen=True)
class Window(View):
    place: Box

    def read_into(self, box: Box, out: np.ndarray) -> None:
        moved = [outer[inner.start : inner.stop] for inner, outer in zip(box, self.place, strict=True)]
        self.source.read_into(tuple(moved), out)


@dataclass(frozen=True)
class Permuted(View):
    axes: tuple[int, ...]

    def read_into(self, box: Box, out: np.ndarray) -> None:
        back = [self.axes.index(axis) for axis in range(len(self.axes))]
        self.source.read_into(tuple(box[axis] for axis in back), out.transpose(back))


@dataclass(frozen=True)
class Reshaped(View):
    def read_into(self, box: Box, out: np.ndarray) -> None:
        strides = boxes.row_major_strides(self.shape)
        gather(self.source.read_flat_into, boxes.flat_span(box, strides).start, strides, out)


@dataclass(frozen=True)
class Tiled(LazyTensor):
    """Tensors laid side by side. Build it with `tile` or `concat`, which check that they fit."""

    tiles: Sequence[tuple[Box, LazyTensor]]

    @property
    def children(self) -> Sequence[LazyTensor]:
        return [tensor for _, tensor in self.tiles]

    @cached_property
    def _edges(self) -> np.ndarray:
        return np.array([_edges_of(box) for box, _ in self.tiles]).T.copy()

    def read_into(self, box: Box, out: np.ndarray) -> None:
        read_each((tensor, part, out[boxes.index(place)]) for tensor, part, place in self._overlaps(box))

    def window(self, box: Box) -> LazyTensor:
        if not boxes.volume(box):
            return super().window(box)
        return _joined(
            boxes.shape_of(box), [(place, tensor.window(part)) for tensor, part, place in self._overlaps(box)]
        )

    def _overlaps(self, box: Box) -> Iterator[tuple[LazyTensor, Box, Box]]:
        """Each tile that `box` touches, with their overlap as the tile counts it and as `box` does."""
        # A tile overlaps the box if it starts before the box stops and stops after the box starts.
        limits = [[span.stop] for span in box] + [[-span.start] for span in box]
        for number in np.flatnonzero((self._edges < limits).all(axis=0)).tolist():
            place, tensor = self.tiles[number]
            overlap = boxes.intersect(box, place)
            yield tensor, boxes.relative(overlap, place), boxes.relative(overlap, box)


def read_each(reads: Iterable[tuple[LazyTensor, Box, np.ndarray]]) -> None:
    """Reads each tensor's box into its array."""
    requests = []
    for tensor, box, out in reads:
        if tensor.remote_file is None:
            tensor.read_into(box, out)
        else:
            requests.append((tensor, box, out))
    if requests:
        for_each(lambda read: read[0].read_into(*read[1:]), requests, near=requests[0][0].remote_file)


def _edges_of(box: Box) -> list[int]:
    return [span.start for span in box] + [-span.stop for span in box]


def tile(shape: Shape, tiles: Iterable[tuple[Box, LazyTensor]]) -> LazyTensor:
    """The tensor of `shape` that `tiles` make up. Raises ValueError unless they cover it exactly once."""
    tiles = list(tiles)
    if any(boxes.shape_of(box) != tensor.shape or len(box) != len(shape) for box, tensor in tiles):
        raise ValueError("a piece does not have the shape of its place")
    if not tiles or not boxes.covers_once(shape, [box for box, _ in tiles]):
        raise ValueError(f"the pieces do not cover {list(shape)} exactly once")
    return _joined(shape, tiles)


def concat(tensors: Sequence[LazyTensor], axis: int = 0) -> LazyTensor:
    outline = boxes.whole(tensors[0].shape)
    stops = list(accumulate(tensor.shape[axis] for tensor in tensors))
    places = [boxes.along(outline, axis, range(*span)) for span in zip([0, *stops], stops, strict=False)]
    if any(boxes.shape_of(place) != tensor.shape for place, tensor in zip(places, tensors, strict=True)):
        raise ValueError(f"pieces of different shapes cannot be joined on axis {axis}")
    shape = boxes.shape_of(boxes.along(outline, axis, range(stops[-1])))
    return _joined(shape, list(zip(places, tensors, strict=True)))


def _joined(shape: Shape, tiles: Sequence[tuple[Box, LazyTensor]]) -> LazyTensor:
    filled = tuple(pair for pair in tiles if pair[1].size)
    dtype = (filled or tiles)[0][1].dtype
    if any(tensor.dtype is not dtype and tensor.dtype != dtype for _, tensor in filled):
        raise ValueError("the pieces have different dtypes")
    return filled[0][1] if len(filled) == 1 else Tiled(dtype, shape, filled)


def leaves(tensors: Iterable[LazyTensor]) -> Iterator[LazyTensor]:
    """The tensors that `tensors` are read from in the end. One that several of them read comes several times."""
    waiting, seen = list(tensors), {}
    while waiting:
        tensor = waiting.pop()
        if id(tensor) in seen:
            continue
        if children := tensor.children:
            seen[id(tensor)] = tensor  # kept, so that its id stays its own
            waiting += children
        else:
            yield tensor
