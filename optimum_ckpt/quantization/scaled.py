"""compressed-tensors' rounding of one matrix, as lazy tensors.

`r` rounds to the weight's dtype. The peak is the largest magnitude in a tile: a row, part of a row, or a square.

    scale = r(peak / divisor), or epsilon if that is zero        code = nearest(clip(r(W / scale)))
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..core import boxes
from ..core.boxes import Box, Shape
from ..core.computed import Computed, Reduction
from ..core.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT16, FLOAT32, INT8, INT32, DType
from ..core.numeric import not_finite
from ..core.tensors import PIECE, LazyTensor

EPSILONS = {BFLOAT16: 2.0**-7, FLOAT16: 2.0**-10, FLOAT32: 2.0**-23}


@dataclass(frozen=True)
class Encoding:
    dtype: DType  # as stored
    bits: int
    limit: int  # the largest magnitude of a code
    divisor: float

    @property
    def per_element(self) -> int:
        return 8 * self.dtype.itemsize // self.bits

    @property
    def offset(self) -> int:
        """Codes that share a word are stored unsigned."""
        return self.limit if self.per_element > 1 else 0

    def values(self) -> np.ndarray:
        """For each byte, the numbers that its codes stand for."""
        byte = np.arange(256)[:, None]
        if self.dtype == FLOAT8_E4M3:
            exponent, fraction = byte >> 3 & 15, (byte & 7) / 8
            magnitude = np.where(byte & 127 == 127, np.nan, (fraction + (exponent > 0)) * 2.0 ** (exponent.clip(1) - 7))
            return np.where(byte & 128, -magnitude, magnitude).astype(np.float32)
        fields = byte >> np.arange(0, 8, self.bits) & (1 << self.bits) - 1
        return (fields - self.offset).astype(np.int8).astype(np.float32)


FP8 = Encoding(FLOAT8_E4M3, 8, 448, 448)
PLAIN_INT8 = Encoding(INT8, 8, 128, 127.5)
PACKED_INT8 = Encoding(INT32, 8, 128, 127.5)
PACKED_INT4 = Encoding(INT32, 4, 8, 7.5)
ENCODINGS = (FP8, PLAIN_INT8, PACKED_INT8, PACKED_INT4)


@dataclass(frozen=True)
class Rounding:
    name: str
    encoding: Encoding
    height: int
    width: int  # divides the matrix's

    def apply(self, weight: LazyTensor) -> tuple[LazyTensor, LazyTensor]:
        """The codes and the scales."""
        rows, columns = weight.shape
        shape = (-(-rows // self.height), columns // self.width)
        scales = (RowScales if self.height == 1 else BlockScales)(weight.dtype, shape, weight, self)
        return Codes(self.encoding.dtype, (rows, columns // self.encoding.per_element), scales), scales

    def peak_bits(self, weights: np.ndarray) -> np.ndarray:
        """The peak of each run of `width` weights, as an unsigned integer."""
        from .scaled_kernels import find_peaks

        peaks = np.empty(weights.size // self.width, f"u{weights.itemsize}")
        find_peaks(weights.reshape(-1, self.width), peaks)
        return peaks

    def scales(self, peak_bits: np.ndarray, dtype: DType) -> np.ndarray:
        from .scaled_kernels import peaks_to_scales

        values = peak_bits.view(dtype.carrier)
        if peaks_to_scales(values.reshape(-1), np.float32(self.encoding.divisor), np.float32(EPSILONS[dtype])):
            raise not_finite(self.name)
        return values


@dataclass(frozen=True)
class RowScales(LazyTensor):
    """For tiles within a row. A large model has too many to keep, so they are found again with the codes."""

    source: LazyTensor
    rounding: Rounding

    def read_into(self, box: Box, out: np.ndarray) -> None:
        for piece, weights in _read_groups(self.source, box, self.rounding.width):
            out[boxes.index(boxes.relative(piece, box))] = self.of(piece, weights).reshape(boxes.shape_of(piece))

    def of(self, groups: Box, weights: np.ndarray) -> np.ndarray:
        """The scale of each of `groups`, given their weights."""
        return self.rounding.scales(self.rounding.peak_bits(weights), self.dtype)


@dataclass(frozen=True)
class BlockScales(Reduction):
    """For tiles that span rows. They are few and each takes much reading, so they are kept."""

    rounding: Rounding

    def partial(self, box: Box) -> np.ndarray:
        return self.rounding.peak_bits(self.source.read(box))

    def combine(self, partials: list[np.ndarray]) -> np.ndarray:
        by_row = np.concatenate(partials).reshape(-1, self.shape[1])
        peaks = np.maximum.reduceat(by_row, np.arange(0, len(by_row), self.rounding.height))
        return self.rounding.scales(peaks, self.dtype)

    def of(self, groups: Box, weights: np.ndarray) -> np.ndarray:
        rows, columns = groups
        return self.value()[np.array(rows) // self.rounding.height, columns.start : columns.stop].ravel()


@dataclass(frozen=True)
class Codes(Computed):
    """Where several share a word, the first column is lowest."""

    scales: RowScales | BlockScales

    @property
    def grain(self) -> Shape:
        rounding = self.scales.rounding
        return 1, rounding.width // rounding.encoding.per_element

    def compute(self, box: Box, out: np.ndarray) -> None:
        step = self.grain[1]
        groups = box[0], range(box[1].start // step, box[1].stop // step)
        stored = out.reshape(-1, step).view(np.uint8)
        for piece, weights in _read_groups(self.scales.source, groups, self.scales.rounding.width):
            self._encode(weights, self.scales.of(piece, weights), stored[: len(weights)])
            stored = stored[len(weights) :]

    def _encode(self, weights: np.ndarray, scales: np.ndarray, stored: np.ndarray) -> None:
        from .scaled_kernels import join_nibbles, to_float8, to_integers

        encoding = self.scales.rounding.encoding
        limit = np.float32(encoding.limit)
        codes = stored if encoding.bits == 8 else np.empty(weights.shape, np.uint8)
        if encoding == FP8:
            to_float8(weights, scales, limit, codes)
        else:
            to_integers(weights, scales, limit, encoding.offset, codes)
        if encoding.bits == 4:
            join_nibbles(codes.reshape(-1).view(np.uint16), stored.reshape(-1))


@dataclass(frozen=True)
class Restored(Computed):
    """`code * scale`. Tiles at the edges may be smaller."""

    codes: LazyTensor
    scales: LazyTensor
    encoding: Encoding
    height: int
    width: int

    @property
    def grain(self) -> Shape:
        return 1, self.shape[1]

    def compute(self, box: Box, out: np.ndarray) -> None:
        rows, columns = box
        stored = self.codes.read((rows, range(self.codes.shape[1]))).view(np.uint8)
        values = self.encoding.values().take(stored, axis=0).reshape(len(rows), -1)[:, : len(columns)]
        tile_rows = np.arange(rows.start, rows.stop) // self.height
        scales = self.scales.read((range(tile_rows[0], tile_rows[-1] + 1), range(self.scales.shape[1])))
        spread = scales[tile_rows - tile_rows[0]].repeat(min(self.width, len(columns)), axis=1)
        np.multiply(values, spread[:, : len(columns)], out)


def _read_groups(source: LazyTensor, groups: Box, width: int) -> Iterator[tuple[Box, np.ndarray]]:
    """Small parts of `groups` in order, each with its weights, one group to a row."""
    for rows, columns in boxes.split(groups, max(1, PIECE // width)):
        weights = source.read((rows, range(columns.start * width, columns.stop * width)))
        yield (rows, columns), weights.reshape(-1, width)
