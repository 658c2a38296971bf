"""Which indices of a DTensor one rank holds. Its pickle has no offsets, only the mesh and the placements."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, product
from typing import NamedTuple

from ...core.boxes import Box, Shape


class Cut(NamedTuple):
    """What one dimension of the mesh does to the tensor."""

    axis: int
    ranks: int  # along that dimension
    position: int  # this rank's, among them
    split_factor: int = 1  # _StridedShard first makes this many parts, and then takes its share of each


@lru_cache(maxsize=256)
def local_layout(shape: Shape, cuts: tuple[Cut, ...]) -> tuple[Shape, tuple[tuple[Box, Box], ...]]:
    """The local tensor's shape, and each of its non-empty boxes: in the whole tensor, and in the local one."""
    runs = [_runs(size, [cut for cut in cuts if cut.axis == axis]) for axis, size in enumerate(shape)]
    places = zip(product(*runs), product(*map(_end_to_end, runs)), strict=True)
    return tuple(sum(map(len, each)) for each in runs), tuple(places)


def _runs(size: int, cuts: Sequence[Cut]) -> list[range]:
    """The indices of one axis that are left after `cuts`, in the local tensor's order."""
    runs = [range(size)]
    for cut in _as_plain_cuts(cuts) or cuts:
        held = range(sum(map(len, runs)))
        parts = [_chunk(held, cut.split_factor, number) for number in range(cut.split_factor)]
        runs = [run for part in parts for run in _select(runs, _chunk(part, cut.ranks, cut.position))]
    return [run for run in runs if run]


def _as_plain_cuts(cuts: Sequence[Cut]) -> list[Cut] | None:
    """The cuts in the order in which they were made, if that is all that their split factors say.

    FSDP2 cuts what tensor parallelism has already cut, and records that as a split factor on the earlier mesh
    dimension. Where the sizes are uneven, taking that factor literally would give other rows.
    """
    ordered: list[Cut] = []
    for cut in reversed(cuts):
        parts_before = [math.prod(each.ranks for each in ordered[:place]) for place in range(len(ordered) + 1)]
        if cut.split_factor not in parts_before:
            return None
        ordered.insert(parts_before.index(cut.split_factor), cut._replace(split_factor=1))
    return ordered


def _chunk(indices: range, count: int, position: int) -> range:
    """As `torch.chunk`: full shares until nothing is left."""
    share = -(-len(indices) // count)
    return indices[position * share : (position + 1) * share]


def _select(runs: Sequence[range], wanted: range) -> Iterator[range]:
    for run, place in zip(runs, _end_to_end(runs), strict=True):
        if found := run[max(0, wanted.start - place.start) : max(0, wanted.stop - place.start)]:
            yield found


def _end_to_end(runs: Sequence[range]) -> list[range]:
    return [range(stop - len(run), stop) for run, stop in zip(runs, accumulate(map(len, runs)), strict=True)]
