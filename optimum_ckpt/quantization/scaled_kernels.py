"""The loops of `scaled`. Each takes one group of weights to a row, and one scale for each group."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from ..core.kernels import decode, encode, f32, kernel, u32

ROUNDER = f32(1.5 * 2**23)  # adding it leaves the nearest integer, ties to even, in the lowest bits


def _magnitude(element: Any) -> Any:
    """In a kernel: an element's bits without the sign. They order as magnitudes do, with NaN above infinity."""
    raise NotImplementedError


@overload(_magnitude, strict=False)
def _magnitude_of(element: Any) -> Any:
    if element == types.float32:
        return lambda element: u32(f32(element).view(u32) & u32(0x7FFFFFFF))
    return lambda element: np.uint16(element & 0x7FFF)


@kernel
def find_peaks(groups: np.ndarray, peak_bits: np.ndarray) -> None:
    for group in range(groups.shape[0]):
        peak = _magnitude(groups[group, 0])
        for i in range(groups.shape[1]):
            peak = max(peak, _magnitude(groups[group, i]))
        peak_bits[group] = peak


@kernel
def peaks_to_scales(values: np.ndarray, divisor: np.float32, epsilon: np.float32) -> int:
    """Works in place, and returns how many peaks are not finite."""
    bad = 0
    for i in range(values.size):
        peak = decode(values[i])
        bad += not peak < f32(np.inf)
        scale = decode(encode(peak / divisor, values))
        values[i] = encode(scale if scale != 0 else epsilon, values)
    return bad


@kernel
def _ratio(element: Any, scale: np.float32, like: np.ndarray, low: np.float32, high: np.float32) -> np.float32:
    return min(max(decode(encode(decode(element) / scale, like)), low), high)


@kernel
def to_integers(groups: np.ndarray, scales: np.ndarray, limit: np.float32, offset: int, out: np.ndarray) -> None:
    """Rounds to `-limit` up to `limit - 1`, and adds `offset`."""
    for group in range(groups.shape[0]):
        scale = decode(scales[group])
        for i in range(groups.shape[1]):
            ratio = _ratio(groups[group, i], scale, groups, -limit, limit - f32(1))
            out[group, i] = f32(ratio + ROUNDER).view(u32) + u32(offset)


@kernel
def to_float8(groups: np.ndarray, scales: np.ndarray, limit: np.float32, out: np.ndarray) -> None:
    for group in range(groups.shape[0]):
        scale = decode(scales[group])
        for i in range(groups.shape[1]):
            ratio = _ratio(groups[group, i], scale, groups, -limit, limit)
            bits = f32(abs(ratio)).view(u32)
            code = u32(u32(bits - u32(0x3C000000 - 0x7FFFF) + (u32(bits >> u32(20)) & u32(1))) >> u32(20))
            if bits < 0x3C800000:  # subnormal: adding 2^14 lets the hardware round to a multiple of 2^-9
                code = f32(abs(ratio) + f32(2**14)).view(u32)
            out[group, i] = code | u32(u32(f32(ratio).view(u32) >> u32(24)) & u32(0x80))


@kernel
def join_nibbles(pairs: np.ndarray, out: np.ndarray) -> None:
    for i in range(out.size):
        out[i] = pairs[i] | pairs[i] >> 4
