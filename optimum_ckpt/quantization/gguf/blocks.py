"""Between float tensors and GGUF's types. A quantized row is a run of blocks, each with its own float16 scale."""

import math
from dataclasses import dataclass

import gguf
import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from ...core import boxes
from ...core.boxes import Box
from ...core.computed import Computed
from ...core.dtypes import FLOAT16, FLOAT32, UINT8
from ...core.errors import OptionError
from ...core.numeric import cast, finite, not_finite
from ...core.tensors import LazyTensor
from ...formats.gguf_file import FLOAT_TYPES, Encoded

TERNARY_TYPES = (Type.TQ1_0, Type.TQ2_0)  # their scale follows the codes; the others' comes first
FLOAT16_OVERFLOW = 65520
READ_BYTES = 1 << 20  # a piece of blocks stands for up to twenty times as many bytes of floats


def fits(tensor: LazyTensor, kind: Type) -> bool:
    return not tensor.shape[-1] % GGML_QUANT_SIZES[kind][0]


def encoded(tensor: LazyTensor, kind: Type, name: str) -> Encoded:
    if kind in FLOAT_TYPES:
        return Encoded(kind, finite(cast(tensor, FLOAT_TYPES[kind], name), name))
    return Encoded(kind, Blocks(UINT8, gguf.quant_shape_to_byte_shape(tensor.shape, kind), tensor, kind, name))


def decoded(tensor: Encoded, name: str) -> LazyTensor:
    if tensor.kind in FLOAT_TYPES:
        return cast(tensor.data, FLOAT32, name)
    return Values(FLOAT32, tensor.shape, tensor.data, tensor.kind)


@dataclass(frozen=True)
class Blocks(Computed):
    source: LazyTensor
    kind: Type
    name: str

    @property
    def grain(self) -> tuple[int, int]:
        return 1, GGML_QUANT_SIZES[self.kind][1]

    def compute(self, box: Box, out: np.ndarray) -> None:
        from . import block_kernels

        quantize = getattr(block_kernels, self.kind.name.lower())
        length, nbytes = GGML_QUANT_SIZES[self.kind]
        remaining = out.reshape(-1, nbytes)
        for piece in boxes.split(
            _stretched(box, nbytes, length), READ_BYTES // self.source.dtype.itemsize, (1, length)
        ):
            values = self.source.read(piece).reshape(-1, length)
            codes, remaining = remaining[: len(values)], remaining[len(values) :]
            scales = np.empty(len(values), FLOAT16.carrier)
            largest = quantize(values, codes, scales)
            if not math.isfinite(largest):
                raise not_finite(self.name)
            if largest >= FLOAT16_OVERFLOW:
                raise OptionError(f"{self.name} is too large for {self.kind.name}'s float16 scales. Use bf16 or f32.")
            codes.view(scales.dtype)[:, -1 if self.kind in TERNARY_TYPES else 0] = scales


@dataclass(frozen=True)
class Values(Computed):
    blocks: LazyTensor
    kind: Type

    @property
    def grain(self) -> tuple[int, ...]:
        return (*super().grain[:-1], GGML_QUANT_SIZES[self.kind][0])

    def compute(self, box: Box, out: np.ndarray) -> None:
        out[...] = gguf.dequantize(self.blocks.read(_stretched(box, *GGML_QUANT_SIZES[self.kind])), self.kind)


def _stretched(box: Box, old: int, new: int) -> Box:
    """The same blocks, where each is `new` wide instead of `old`."""
    return (*box[:-1], range(box[-1].start // old * new, box[-1].stop // old * new))
