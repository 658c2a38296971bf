"""Whether two tensors hold the same bits."""

from collections.abc import Hashable

from .files import Stored
from .tensors import LazyTensor, Tiled


def identical(first: LazyTensor, second: LazyTensor) -> bool:
    """Reads the values only where the metadata cannot tell, and then stops at the first difference."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    if _fingerprint(first) == _fingerprint(second):
        return True
    return all(first.read(box).tobytes() == second.read(box).tobytes() for box in first.pieces())


def _fingerprint(tensor: LazyTensor) -> Hashable:
    if isinstance(tensor, Tiled):
        return frozenset((box, _fingerprint(child)) for box, child in tensor.tiles)
    return tensor.crc if isinstance(tensor, Stored) and tensor.crc else tensor
