"""A matrix plus a low-rank product, as lazy tensors. The arithmetic is float32, rounded once at the end."""

from dataclasses import dataclass

import numpy as np

from ...core import boxes
from ...core.boxes import Box, Shape
from ...core.computed import Computed, Reduction
from ...core.dtypes import FLOAT32, DType
from ...core.tensors import PIECE, LazyTensor
from .panels import GRAIN, MOST_UNSHARED, most_columns, panels_of


@dataclass(frozen=True)
class Update:
    """`scale * (left @ right)`, of float32 factors. DoRA then gives each output feature its trained magnitude."""

    left: LazyTensor
    right: LazyTensor
    scale: float
    magnitude: LazyTensor | None = None
    output_axis: int = 0

    @property
    def shape(self) -> Shape:
        return self.left.shape[0], self.right.shape[1]

    def transposed(self) -> "Update":
        left, right = self.right.permute(1, 0), self.left.permute(1, 0)
        return Update(left, right, self.scale, self.magnitude, 1 - self.output_axis)

    def applied(self, weight: LazyTensor, dtype: DType) -> LazyTensor:
        """A convolution's weight counts as a matrix with one row per output channel."""
        shape = self.shape
        sum_dtype = dtype if self.magnitude is None else FLOAT32
        merged: LazyTensor = Sum(sum_dtype, shape, weight.reshape(shape), self.left, self.right, self.scale)
        if self.magnitude is not None and self.output_axis == 0:
            merged = NormalizedRows(dtype, shape, merged, self.magnitude)
        elif self.magnitude is not None:
            merged = NormalizedColumns(dtype, shape, merged, self.magnitude, ColumnNorms(FLOAT32, shape[1:], merged))
        return merged.reshape(weight.shape)


@dataclass(frozen=True)
class Sum(Computed):
    base: LazyTensor
    left: LazyTensor
    right: LazyTensor
    scale: float

    @property
    def grain(self) -> Shape:
        return 1, GRAIN

    def compute(self, box: Box, out: np.ndarray) -> None:
        from .merge_kernels import add_product

        rank = self.left.shape[1]
        for axis, most in enumerate((max(1, MOST_UNSHARED // rank), most_columns(self.right))):
            if out.shape[axis] > most:  # or too much of a factor would be held
                for start in range(0, out.shape[axis], most):
                    part = boxes.along(box, axis, box[axis][start : start + most])
                    self.read_into(part, out[boxes.index(boxes.relative(part, box))])
                return
        left, panels = self.left.read((box[0], range(rank))), panels_of(self.right, box[1])
        add_product(self.base.read(box), left, panels, np.float32(self.scale), out)


@dataclass(frozen=True)
class NormalizedRows(Computed):
    source: LazyTensor
    magnitude: LazyTensor

    @property
    def grain(self) -> Shape:
        return 1, self.shape[1]

    def compute(self, box: Box, out: np.ndarray) -> None:
        from .merge_kernels import normalize_rows

        for part in boxes.split(box, PIECE // 4, self.grain):  # small, because they are held in float32
            target = out[boxes.index(boxes.relative(part, box))]
            normalize_rows(self.source.read(part), self.magnitude.read(part[:1]), target)


@dataclass(frozen=True)
class ColumnNorms(Reduction):
    def partial(self, box: Box) -> tuple[range, np.ndarray]:
        from .merge_kernels import column_squares

        return box[1], column_squares(self.source.read(box)).astype(np.float32)

    def combine(self, partials: list[tuple[range, np.ndarray]]) -> np.ndarray:
        totals = np.zeros(self.shape)
        for columns, squares in partials:
            totals[columns.start : columns.stop] += squares
        return np.sqrt(totals).astype(np.float32)


@dataclass(frozen=True)
class NormalizedColumns(Computed):
    source: LazyTensor
    magnitude: LazyTensor
    norms: ColumnNorms

    def compute(self, box: Box, out: np.ndarray) -> None:
        from .merge_kernels import normalize_columns

        norms = self.norms.read(box[1:])
        normalize_columns(self.source.read(box), self.magnitude.read(box[1:]), norms, out)
