"""Element-wise views of float tensors: another dtype, and a guard against NaN."""

from dataclasses import dataclass

import numpy as np

from .boxes import Box
from .computed import Computed
from .dtypes import FLOATS, DType
from .errors import DamagedCheckpointError, OptionError
from .tensors import LazyTensor


@dataclass(frozen=True)
class Cast(Computed):
    source: LazyTensor
    name: str

    def compute(self, box: Box, out: np.ndarray) -> None:
        from .kernels import convert

        if convert(self.source.read(box).reshape(-1), out.reshape(-1)):
            raise OptionError(f"{self.name} has values too large for {self.dtype}. Choose a wider --dtype.")


@dataclass(frozen=True)
class Finite(Computed):
    source: LazyTensor
    name: str

    def compute(self, box: Box, out: np.ndarray) -> None:
        from .kernels import count_non_finite

        self.source.read_into(box, out)
        if count_non_finite(out.reshape(-1)):
            raise not_finite(self.name)


def cast(tensor: LazyTensor, dtype: DType, name: str) -> LazyTensor:
    """`tensor` rounded to `dtype` as torch rounds it. Reading a value that overflows is an error."""
    return tensor if tensor.dtype == dtype else Cast(dtype, tensor.shape, tensor, name)


def finite(tensor: LazyTensor, name: str) -> LazyTensor:
    """`tensor`, except that reading NaN or infinity is an error."""
    return Finite(tensor.dtype, tensor.shape, tensor, name)


def must_be_finite(tensor: LazyTensor, name: str) -> bool:
    """An attention mask holds minus infinity on purpose."""
    return tensor.dtype in FLOATS and not name.endswith("mask")


def not_finite(name: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"{name} holds NaN or infinity. The run may have diverged; try an earlier step.")
