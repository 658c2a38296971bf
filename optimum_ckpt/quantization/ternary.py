"""BitNet's rounding of one matrix, as lazy tensors.

`r` rounds to the recipe's dtype: bfloat16 in onebitllms' `_weight_quant`, float32 in transformers' `WeightQuant`.

    scale = r(1 / max(r(mean(abs(W))), r(1e-5)))        code = clip(rint(r(W * scale)), -1, 1)

A code is non-zero exactly when the weight's magnitude reaches some threshold, so the kernels only compare.
"""

import math
from dataclasses import dataclass

import numpy as np

from ..core import boxes
from ..core.boxes import Box
from ..core.computed import Computed, Reduction
from ..core.dtypes import FLOAT32, UINT8, DType
from ..core.numeric import cast, not_finite
from ..core.tensors import LazyTensor

CODES_PER_BYTE = 4


@dataclass(frozen=True)
class Ternary(Reduction):
    """The scale and the threshold of the matrix `source`."""

    name: str
    recipe: DType

    @staticmethod
    def of(weight: LazyTensor, name: str, recipe: DType) -> "Ternary":
        return Ternary(FLOAT32, (2,), weight, name, recipe)

    def scale(self) -> LazyTensor:
        return cast(self.narrow(0, 0, 1), self.recipe, self.name)

    def packed(self) -> LazyTensor:
        rows, columns = self.source.shape
        return Packed(UINT8, (rows // CODES_PER_BYTE, columns), self)

    def dense(self) -> LazyTensor:
        return Dense(self.source.dtype, self.source.shape, self)

    def partial(self, box: Box) -> tuple[float, float, int]:
        from .ternary_kernels import magnitudes

        return magnitudes(self.source.read(box).reshape(-1))

    def combine(self, partials: list[tuple[float, float, int]]) -> np.ndarray:
        from .ternary_kernels import scale_and_threshold

        sums, peaks, counts = zip(*partials, strict=True)
        total, peak = math.fsum(sums), max(peaks)
        if not math.isfinite(total):
            raise not_finite(self.name)
        # A matrix that is ternary already keeps its magnitude: its zeros would drag the mean down. Online mode
        # does take that mean on every call, so there it is what training saw.
        is_ternary = total == peak * sum(counts) and self.recipe != FLOAT32
        mean = peak if is_ternary else total / self.source.size
        return np.array(scale_and_threshold(np.float32(mean), np.empty(0, self.recipe.carrier)), np.float32)


@dataclass(frozen=True)
class Packed(Computed):
    """Each byte joins one row from each quarter of the matrix, as `code + 1` in two bits, the first quarter lowest."""

    ternary: Ternary

    def compute(self, box: Box, out: np.ndarray) -> None:
        from .ternary_kernels import pack

        _, threshold = self.ternary.value()
        rows = box[0]
        starts = range(0, CODES_PER_BYTE * self.shape[0], self.shape[0])
        quarters = [boxes.along(box, 0, range(start + rows.start, start + rows.stop)) for start in starts]
        pack(*(self.ternary.source.read(quarter).reshape(-1) for quarter in quarters), threshold, out.reshape(-1))


@dataclass(frozen=True)
class Dense(Computed):
    """`code / scale`."""

    ternary: Ternary

    def compute(self, box: Box, out: np.ndarray) -> None:
        from .ternary_kernels import snap

        scale, threshold = self.ternary.value()
        self.ternary.source.read_into(box, out)
        snap(out.reshape(-1), scale, threshold)
