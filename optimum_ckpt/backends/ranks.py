"""What the formats with one file for each rank have in common."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core.boxes import Shape
from ..core.errors import DamagedCheckpointError, some
from ..core.files import MAX_DIMENSIONS

MAX_RANKS = 1 << 16


def require_ranks(folder: Path, files: Mapping[int, Path], count: int, name: str, advice: str = "") -> list[Path]:
    """The files of ranks 0 to `count` - 1. `name` is a rank's file name, with {} for its number."""
    if not 0 < count <= MAX_RANKS:
        raise DamagedCheckpointError(f"{folder} claims {count} ranks; 1 to {MAX_RANKS:,} are allowed.")
    if absent := [rank for rank in range(count) if rank not in files]:
        raise DamagedCheckpointError(
            f"{folder} lacks rank {some(absent, 8)} of {count}: there is no {some(map(name.format, absent), 2)}. "
            f"Copy every node's rank files into it{advice}."
        )
    return [files[rank] for rank in range(count)]


def natural_shape(sizes: Any) -> Shape:
    """A shape from a pickle, once it is known to be one."""
    if len(sizes) > MAX_DIMENSIONS:
        raise ValueError(f"a shape has more than {MAX_DIMENSIONS} dimensions")
    for size in sizes:  # not `all`: DCP has millions of shapes
        if type(size) is not int or not 0 <= size < 1 << 56:
            raise ValueError("a shape is not a few natural numbers")
    return tuple(sizes)
