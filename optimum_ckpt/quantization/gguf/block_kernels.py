"""The loops of `blocks`. A type's kernel takes one block per row, and returns the largest scale, or NaN if one is.

Loops run to an array's length and not to a constant: LLVM unrolls a short constant loop instead of vectorising it.
"""

import numpy as np

from ...core.kernels import decode, encode, f32, kernel, u32

i32 = np.int32
u8 = np.uint8
MAGNITUDE = 0x7FFFFFFF
ALMOST_HALF = np.nextafter(f32(0.5), f32(0))


@kernel
def q8_0(blocks: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> np.float32:
    factors = _peaks(blocks)
    largest = _scale(factors, 127, scales)
    for b in range(len(blocks)):
        factor = _or_zero(factors[b])
        for i in range(blocks.shape[1]):
            codes[b, 2 + i] = _rounded(decode(blocks[b, i]) * factor)
    return largest


@kernel
def q4_0(blocks: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> np.float32:
    factors = _signed_peaks(blocks)
    largest = _scale(factors, -8, scales)
    half = blocks.shape[1] // 2
    for b in range(len(blocks)):
        factor = _or_zero(factors[b])
        offset = f32(8.5 if factor == factors[b] else 0)  # as the reference does on x86
        for i in range(half):
            low = min(i32(decode(blocks[b, i]) * factor + offset), i32(15))
            high = min(i32(decode(blocks[b, u32(half + i)]) * factor + offset), i32(15))
            codes[b, 2 + i] = low | high << 4
    return largest


@kernel
def tq2_0(blocks: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> np.float32:
    digits, largest = _ternary_digits(blocks, scales)
    runs = digits.reshape(len(blocks), 2, 4, blocks.shape[1] // 8)
    for b in range(len(blocks)):
        for h in range(2):
            for j in range(runs.shape[3]):
                byte = runs[b, h, 0, j] | runs[b, h, 1, j] << 2 | runs[b, h, 2, j] << 4 | runs[b, h, 3, j] << 6
                codes[b, 32 * h + j] = byte
    return largest


@kernel
def tq1_0(blocks: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> np.float32:
    """Five base-3 digits to a byte, and four in the last run, as a fraction of 256."""
    digits, largest = _ternary_digits(blocks, scales)
    length = blocks.shape[1]
    for b in range(len(blocks)):
        d = digits[b]
        for j in range(length // 8):
            codes[b, j] = _base_3(d[j], d[j + 32], d[j + 64], d[j + 96], d[j + 128])
        for j in range(length // 16):
            codes[b, j + 32] = _base_3(d[j + 160], d[j + 176], d[j + 192], d[j + 208], d[j + 224])
        for j in range(length // 64):
            codes[b, j + 48] = _base_3(d[j + 240], d[j + 244], d[j + 248], d[j + 252], u8(0))
    return largest


@kernel
def _base_3(a: u8, b: u8, c: u8, d: u8, e: u8) -> u8:
    return (u8(81 * a + 27 * b + 9 * c + 3 * d + e) * 256 + 242) // 243


@kernel
def _ternary_digits(blocks: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.float32]:
    factors, digits = _peaks(blocks), np.empty(blocks.shape, u8)
    largest = _scale(factors, 1, scales)
    for b in range(len(blocks)):
        factor = _or_zero(factors[b])
        for i in range(blocks.shape[1]):
            digits[b, i] = _rounded(decode(blocks[b, i]) * factor) + 1
    return digits, largest


@kernel
def _peaks(blocks: np.ndarray) -> np.ndarray:
    """Each block's largest magnitude. Magnitudes order as their bits do, with NaN on top."""
    peaks = np.empty(len(blocks), i32)
    for b in range(len(blocks)):
        peak = i32(0)
        for i in range(blocks.shape[1]):
            peak = max(peak, i32(_bits(blocks[b, i]) & MAGNITUDE))
        peaks[b] = peak
    return peaks.view(f32)


@kernel
def _signed_peaks(blocks: np.ndarray) -> np.ndarray:
    """Each block's first value of the largest magnitude."""
    peaks = _peaks(blocks).view(i32)
    for b in range(len(blocks)):
        peak, first = peaks[b], i32(MAGNITUDE)
        for i in range(blocks.shape[1]):
            bits = _bits(blocks[b, i])
            first = min(first, i32(2 * i + (bits < 0) if i32(bits & MAGNITUDE) == peak else MAGNITUDE))
        peaks[b] = peak | first << 31
    return peaks.view(f32)


@kernel
def _scale(peaks: np.ndarray, divisor: int, scales: np.ndarray) -> np.float32:
    """Fills `scales`, replaces each peak by its scale's reciprocal, and returns the largest scale."""
    largest = i32(0)
    for b in range(peaks.size):
        scale = peaks[b] / f32(divisor)
        scales[b] = encode(scale, scales)
        peaks[b] = f32(1) / scale if scale else f32(0)
        largest = max(largest, i32(_bits(scale) & MAGNITUDE))
    return i32(largest).view(f32)


@kernel
def _or_zero(factor: np.float32) -> np.float32:
    """The reciprocal of a subnormal scale overflows. That scale is zero in float16, so any code will do."""
    return factor if abs(factor) < f32(np.inf) else f32(0)


@kernel
def _rounded(value: np.float32) -> np.int32:
    """Ties go away from zero."""
    return i32(value + np.copysign(ALMOST_HALF, value))


@kernel
def _bits(element: float) -> np.int32:
    return f32(decode(element)).view(i32)
