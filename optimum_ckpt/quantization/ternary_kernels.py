"""The loops of `ternary`."""

import numpy as np

from ..core.kernels import decode, encode, f32, kernel, summing_kernel, u32


@summing_kernel
def magnitudes(weights: np.ndarray) -> tuple[float, float, int]:
    """Their sum, the largest, and how many are not zero."""
    total, peak, count = 0.0, u32(0), u32(0)
    for i in range(weights.size):
        magnitude = f32(abs(decode(weights[i])))
        total += np.float64(magnitude)
        peak = max(peak, magnitude.view(u32))  # non-negative floats order as their bits do
        count = u32(count + (magnitude != 0))
    return total, float(u32(peak).view(f32)), int(count)


@kernel
def scale_and_threshold(mean: np.float32, recipe: np.ndarray) -> tuple[np.float32, np.float32]:
    floor = decode(encode(f32(1e-5), recipe))
    scale = decode(encode(f32(1) / max(decode(encode(mean, recipe)), floor), recipe))
    low, high = 0, 0x7F800000  # bisect for the least float32 that rounds away from zero
    while low < high:
        middle = (low + high) // 2
        if decode(encode(u32(middle).view(f32) * scale, recipe)) > 0.5:
            high = middle
        else:
            low = middle + 1
    return scale, u32(low).view(f32)


@kernel
def pack(a: np.ndarray, b: np.ndarray, c: np.ndarray, d: np.ndarray, threshold: np.float32, out: np.ndarray) -> None:
    def field(element: float) -> int:
        return int(decode(element) > -threshold) + int(decode(element) >= threshold)

    for i in range(out.size):
        out[i] = field(a[i]) | field(b[i]) << 2 | field(c[i]) << 4 | field(d[i]) << 6


@kernel
def snap(weights: np.ndarray, scale: np.float32, threshold: np.float32) -> None:
    magnitude = f32(1) / scale
    for i in range(weights.size):
        value = decode(weights[i])
        weights[i] = encode(np.copysign(magnitude if abs(value) >= threshold else f32(0), value), weights)
