"""The loops of `low_rank`.

BLAS is of no use here: its order of summation depends on the shape of the block, and so would the output's bytes.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from ...core.kernels import decode, encode, f32, kernel, summing_kernel

# A tile of sums fills most of the vector registers, and the panels of a band stay in the second-level cache.
TILE_ROWS = 6
TILE_COLUMNS = 64 if "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2] else 16  # the cache's key
BAND_COLUMNS = 512
CACHE_LINE = 64


@intrinsic
def _multiply_tile(_: Any, rows: Any, panel: Any, sums: Any, start: Any) -> Any:
    """`sums[:, start : start + TILE_COLUMNS] = rows @ panel`, each sum in order of rank.

    It is spelled out in vector instructions because Numba's own loops keep the sums in memory.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        rows, panel, sums = (context.make_array(signature.args[n])(context, builder, values[n]) for n in range(3))
        rank = builder.extract_value(panel.shape, 0)
        vector = ir.VectorType(ir.FloatType(), TILE_COLUMNS)
        multiply_add = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{TILE_COLUMNS}f32"
        )

        def address(array: Any, row: Any, row_length: Any, column: Any) -> Any:
            return builder.gep(array.data, [builder.add(builder.mul(row, row_length), column)])

        def repeated(scalar: Any) -> Any:
            first = builder.insert_element(vector(None), scalar, cgutils.int32_t(0))
            return builder.shuffle_vector(first, first, ir.VectorType(cgutils.int32_t, TILE_COLUMNS)(None))

        number = rank.type
        totals = [cgutils.alloca_once_value(builder, vector(None)) for _ in range(TILE_ROWS)]
        with cgutils.for_range(builder, rank) as loop:
            place = address(panel, loop.index, number(TILE_COLUMNS), number(0))
            right = builder.load(builder.bitcast(place, vector.as_pointer()), align=4)
            for row, total in enumerate(totals):
                left = repeated(builder.load(address(rows, number(row), rank, loop.index)))
                builder.store(builder.call(multiply_add, [left, right, builder.load(total)]), total)
        for row, total in enumerate(totals):
            place = address(sums, number(row), number(BAND_COLUMNS), values[3])
            builder.store(builder.load(total), builder.bitcast(place, vector.as_pointer()), align=4)

    matrix = types.float32[:, ::1]
    return types.void(matrix, matrix, matrix, types.intp), generate


@kernel
def aligned_zeros(size: int) -> np.ndarray:
    memory = np.zeros(size + CACHE_LINE, f32)
    skipped = -np.intp(memory.ctypes.data) % CACHE_LINE // memory.itemsize
    return memory[skipped : skipped + size]


@kernel
def _copy(source: np.ndarray, out: np.ndarray) -> None:
    for i in range(source.size):
        out[i] = source[i]


@kernel
def _add_row(base: np.ndarray, sums: np.ndarray, scale: np.float32, out: np.ndarray) -> None:
    for i in range(out.size):
        out[i] = encode(decode(base[i]) + scale * sums[i], out)


@kernel
def pack(rows: np.ndarray, first: int, panels: np.ndarray) -> None:
    """Cuts rows of the right factor, from row `first` on, into panels as wide as a tile."""
    for panel in range(len(panels)):
        for row in range(len(rows)):
            _copy(rows[row, panel * TILE_COLUMNS : (panel + 1) * TILE_COLUMNS], panels[panel, first + row])


@kernel
def add_product(base: np.ndarray, left: np.ndarray, panels: np.ndarray, scale: np.float32, out: np.ndarray) -> None:
    """`out = base + scale * (left @ right)`. Edges are padded to whole tiles, so every element takes the same path."""
    (height, width), rank = out.shape, left.shape[1]
    sums = aligned_zeros(TILE_ROWS * BAND_COLUMNS).reshape(TILE_ROWS, BAND_COLUMNS)
    last_rows = aligned_zeros(TILE_ROWS * rank).reshape(TILE_ROWS, rank)
    for row in range(height % TILE_ROWS):
        _copy(left[height - height % TILE_ROWS + row], last_rows[row])

    for start in range(0, width, BAND_COLUMNS):
        stop = min(start + BAND_COLUMNS, width)
        for top in range(0, height, TILE_ROWS):
            rows = left[top : top + TILE_ROWS] if top + TILE_ROWS <= height else last_rows
            for column in range(start, stop, TILE_COLUMNS):
                _multiply_tile(rows, panels[column // TILE_COLUMNS], sums, column - start)
            for row in range(top, min(top + TILE_ROWS, height)):
                _add_row(base[row, start:stop], sums[row - top], scale, out[row, start:stop])


@summing_kernel
def _norm(values: np.ndarray) -> np.float32:
    total = 0.0
    for i in range(values.size):
        total += np.float64(values[i]) * np.float64(values[i])
    return f32(np.sqrt(total))


@kernel
def normalize_rows(values: np.ndarray, magnitudes: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(values)):
        source, target = values[row], out[row]
        factor = magnitudes[row] / _norm(source)
        for i in range(source.size):
            target[i] = encode(factor * source[i], out)


@kernel
def column_squares(values: np.ndarray) -> np.ndarray:
    totals = np.zeros(values.shape[1])
    for row in range(len(values)):
        source = values[row]
        for i in range(source.size):
            totals[i] += np.float64(source[i]) * np.float64(source[i])
    return totals


@kernel
def normalize_columns(values: np.ndarray, magnitudes: np.ndarray, norms: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(values)):
        source, target = values[row], out[row]
        for i in range(source.size):
            target[i] = encode(magnitudes[i] / norms[i] * source[i], out)
