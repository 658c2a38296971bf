"""The loop of `distance`."""

from typing import Any

import numpy as np

from ..core.kernels import decode, encode, f32, summing_kernel, u32


@summing_kernel
def measure(values: np.ndarray, reference: np.ndarray, bfloat16: np.ndarray, float16: np.ndarray) -> tuple[Any, ...]:
    """The fields of `Distance`. The last two arguments only carry their dtypes."""
    squared_error = squared_norm = 0.0
    unexplained, worst, most, least = u32(0), u32(0), u32(0), u32(0xFFFFFFFF)
    for i in range(values.size):
        got, expected = decode(values[i]), decode(reference[i])
        error = f32(0) if got == expected else f32(abs(got - expected))
        squared_error += np.float64(error) ** 2
        squared_norm += np.float64(expected) ** 2
        is_rounded = (got == decode(encode(expected, bfloat16))) | (got == decode(encode(expected, float16)))
        unexplained = u32(unexplained + (not ((got == expected) | is_rounded)))
        # Non-negative floats order as their bits do, and taking one away sends zero to the far end.
        magnitude = f32(abs(got)).view(u32)
        worst, most, least = max(worst, f32(error).view(u32)), max(most, magnitude), min(least, u32(magnitude - u32(1)))
    magnitudes = np.array([worst, most, least + 1], np.uint32).view(np.float32)
    return squared_error, squared_norm, unexplained, magnitudes[0], magnitudes[1], magnitudes[2] or np.inf
