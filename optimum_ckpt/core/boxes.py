"""Index arithmetic on boxes. A box is one range of indices per axis of a row-major tensor."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import product
from types import EllipsisType

Shape = tuple[int, ...]
Box = tuple[range, ...]


@lru_cache(maxsize=256)
def whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def box_at(offsets: Iterable[int], shape: Iterable[int]) -> Box:
    return tuple([range(start, start + size) for start, size in zip(offsets, shape, strict=True)])


def along(box: Box, axis: int, span: range) -> Box:
    """`box`, with `span` in place of its range on `axis`."""
    return (*box[:axis], span, *box[axis + 1 :])


def shape_of(box: Box) -> Shape:
    return tuple(map(len, box))


def volume(box: Box) -> int:
    return math.prod(map(len, box))


def intersect(first: Box, second: Box) -> Box:
    return tuple([range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True)])


def relative(box: Box, frame: Box) -> Box:
    """`box`, counted from the corner of `frame`."""
    return tuple([range(a.start - b.start, a.stop - b.start) for a, b in zip(box, frame, strict=True)])


def index(box: Box) -> tuple[slice | EllipsisType, ...]:
    """The NumPy index of `box`. The ellipsis makes it a view even of a scalar."""
    return (*[slice(span.start, span.stop) for span in box], ...)


def row_major_strides(shape: Shape) -> Shape:
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def flat_span(box: Box, strides: Shape) -> range:
    """The flat positions from the first element of a non-empty `box` to its last."""
    first = last = 0
    for span, stride in zip(box, strides, strict=True):
        first += span.start * stride
        last += (span.stop - 1) * stride
    return range(first, last + 1)


def flat_boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The flat positions `start` to `stop` in order, as at most 2 x ndim - 1 boxes."""
    if start >= stop:
        return
    if not shape:
        yield ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        first, skipped = divmod(start, row)
        rows = 0 if skipped else (stop - start) // row
        if rows:
            yield (range(first, first + rows), *whole(shape[1:]))
            start += rows * row
        else:
            end = min(row, stop - first * row)
            yield from ((range(first, first + 1), *rest) for rest in flat_boxes(shape[1:], skipped, end))
            start = first * row + end


def aligned(box: Box, grain: Shape, shape: Shape) -> Box:
    """The smallest box around `box` whose edges lie on multiples of `grain`, or at the end of `shape`."""
    return tuple(
        [
            range(span.start - span.start % step, min(span.stop + -span.stop % step, size))
            for span, step, size in zip(box, grain, shape, strict=True)
        ]
    )


def split(box: Box, most: int, grain: Shape | None = None) -> Iterator[Box]:
    """Cuts `box`, outer axes first, into pieces of at most `most` elements, as far as `grain` allows."""
    grain = grain or (1,) * len(box)
    size = volume(box)
    axis = next((axis for axis, span in enumerate(box) if len(span) > grain[axis]), None)
    if size <= most or axis is None:
        yield box
        return
    span = box[axis]
    step = max(1, most // (size // len(span) * grain[axis])) * grain[axis]
    for start in range(0, len(span), step):
        yield from split(along(box, axis, span[start : start + step]), most, grain)


def covers_once(shape: Shape, boxes: Iterable[Box]) -> bool:
    """Whether every element of `shape` lies in exactly one of `boxes`, and nothing outside it does.

    A box is determined by its corners, counted +1 and -1 in turn. Where boxes fit together their inner corners
    cancel, so comparing the sums is exact and takes linear time.
    """
    boxes = [box for box in boxes if volume(box)]
    if not math.prod(shape):
        return not boxes
    outline = whole(shape)
    cut_axes = [axis for axis, span in enumerate(outline) if any(box[axis] != span for box in boxes)]
    signs = [math.prod(choice) for choice in product((1, -1), repeat=len(cut_axes))]

    def corners(of: Sequence[Box]) -> Counter[Shape]:
        total: Counter[Shape] = Counter()
        for box in of:
            points = product(*[(box[axis].start, box[axis].stop) for axis in cut_axes])
            for point, sign in zip(points, signs, strict=True):
                total[point] += sign
        return total

    return corners(boxes) == corners([outline])
