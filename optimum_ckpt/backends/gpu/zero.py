"""How ZeRO lays a group of parameters out in the flat partitions of its ranks."""

import math
from collections.abc import Mapping, Sequence

from ...core.boxes import Shape
from ...core.tensors import LazyTensor, Window, concat

Shapes = Mapping[str, Shape]


def from_cut_group(shapes: Shapes, partitions: Sequence[LazyTensor], gaps: Sequence[int]) -> dict[str, LazyTensor]:
    """Stages 1 and 2: the parameters lie end to end, each followed by its gap, and the whole is cut into partitions."""
    group = concat(partitions)
    parameters, start = {}, 0
    for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
        parameters[name] = group.narrow(0, start, math.prod(shape)).reshape(shape)
        start += math.prod(shape) + gap
    # The end is padded to a multiple of twice the ranks, and some versions save that padding.
    if not start <= group.size < start + 2 * len(partitions):
        raise ValueError(f"the ranks hold {group.size:,} values for {start:,}")
    return parameters


def from_cut_parameters(shapes: Shapes, partitions: Sequence[LazyTensor]) -> dict[str, LazyTensor]:
    """Stage 3: each parameter is padded and cut into equal pieces, and a partition is one rank's pieces end to end."""
    ranks = len(partitions)
    # With one row for each rank, a parameter is a band of columns. `Tiled.window` would make that a tensor per rank.
    rows = concat([partition.reshape((1, partition.size)) for partition in partitions])
    parameters, start = {}, 0
    for name, shape in shapes.items():
        width = piece_size(shape, ranks)
        band = Window(rows.dtype, (ranks, width), rows, (range(ranks), range(start, start + width)))
        parameters[name] = unpadded(band, shape)
        start += width
    if start != rows.shape[1]:
        raise ValueError(f"each rank holds {rows.shape[1]:,} values for {start:,}")
    return parameters


def piece_size(shape: Shape, ranks: int) -> int:
    return -(-math.prod(shape) // ranks)


def unpadded(pieces: LazyTensor, shape: Shape) -> LazyTensor:
    """The parameter of `shape` that the values of `pieces` begin with."""
    size = math.prod(shape)
    return Window(pieces.dtype, (size,), pieces.reshape((pieces.size,)), (range(size),)).reshape(shape)
