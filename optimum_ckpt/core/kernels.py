"""What all Numba kernels share. Importing Numba is slow, so import kernel modules only where they are called.

Kernels take arrays of carriers (see `dtypes`) and do their arithmetic in float32.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numba import njit, types
from numba.extending import overload

f32, u32 = np.float32, np.uint32


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compiles `function` to run without the GIL. Division follows IEEE, or loops would not vectorise."""
    compiled = njit(function, nogil=True, error_model="numpy", **options)
    with suppress(RuntimeError):  # no writable folder: compile on every run
        compiled.enable_caching()
    return compiled


def summing_kernel(function: Callable[..., Any]) -> Any:
    """A kernel that may add in any order, which lets sums vectorise."""
    return kernel(function, fastmath={"reassoc"})


def decode(element: Any) -> Any:
    """In a kernel: the float32 that an element of a float tensor stands for."""
    raise NotImplementedError


def encode(value: Any, like: np.ndarray) -> Any:
    """In a kernel: the element of `like`'s dtype nearest to a float32, ties to even."""
    raise NotImplementedError


@overload(decode, strict=False)
def _decode(element: Any) -> Any:
    def from_bfloat16(element: Any) -> Any:
        return u32(u32(element) << u32(16)).view(f32)

    def from_float16(element: Any) -> Any:
        magnitude = u32(element & 0x7FFF)
        bits = u32((magnitude << u32(13)) + u32(0x70000000 if magnitude >= 0x7C00 else 0x38000000))
        if magnitude < 0x0400:  # subnormal
            bits = f32(f32(np.int32(magnitude)) * f32(2.0**-24)).view(u32)
        return u32(bits | u32(u32(element & 0x8000) << u32(16))).view(f32)

    return {types.uint16: from_bfloat16, types.int16: from_float16}.get(element, lambda element: f32(element))


@overload(encode, strict=False)
def _encode(value: Any, like: Any) -> Any:
    def to_bfloat16(value: Any, like: Any) -> Any:
        bits = f32(value).view(u32)
        rounded = u32(bits + u32(0x7FFF) + (u32(bits >> u32(16)) & u32(1))) >> u32(16)
        return np.uint16(0x7FC0) if value != value else np.uint16(rounded)

    def to_float16(value: Any, like: Any) -> Any:
        bits = f32(value).view(u32)
        magnitude = u32(bits & u32(0x7FFFFFFF))
        half = u32(u32(magnitude - u32(0x38000000 - 0xFFF) + (u32(magnitude >> u32(13)) & u32(1))) >> u32(13))
        if magnitude < 0x38800000:  # subnormal: adding a half lets the hardware round to a multiple of 2^-24
            half = u32(f32(abs(f32(value)) + f32(0.5)).view(u32) - u32(0x3F000000))
        if magnitude >= 0x477FF000:  # 65520 and up
            half = u32(0x7E00 if magnitude > 0x7F800000 else 0x7C00)
        return np.int16(half | u32(u32(bits >> u32(16)) & u32(0x8000)))

    return {types.uint16: to_bfloat16, types.int16: to_float16}.get(like.dtype, lambda value, like: f32(value))


@kernel
def convert(source: np.ndarray, out: np.ndarray) -> int:
    """Rounds one vector into another, and returns how many finite values overflowed."""
    overflows = 0
    for i in range(source.size):
        value = decode(source[i])
        element = encode(value, out)
        out[i] = element
        was_finite = np.isfinite(source[i]) if source.itemsize == 8 else abs(value) != f32(np.inf)
        overflows += (abs(decode(element)) == f32(np.inf)) & was_finite
    return overflows


@kernel
def count_non_finite(values: np.ndarray) -> int:
    count = 0
    for i in range(values.size):
        count += not abs(decode(values[i])) < f32(np.inf)
    return count
