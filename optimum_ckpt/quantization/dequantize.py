"""The dense model that a quantized one stands for."""

from dataclasses import dataclass

import numpy as np

from ..core.boxes import Box
from ..core.computed import Computed
from ..core.dtypes import FLOAT32, FLOATS, UINT8
from ..core.errors import DamagedCheckpointError, UnsupportedCheckpointError
from ..core.model import Model
from ..core.numeric import cast
from ..core.tensors import LazyTensor, concat
from ..transforms.completeness import is_packed
from .ternary import CODES_PER_BYTE


def dequantized(model: Model) -> Model:
    """Quantized weights become float32 ones under their dense names. Every other tensor is left as it is."""
    if not is_packed(model):
        return model
    method = model.setting("quantization_config").get("quant_method")
    if method != "bitnet":
        raise UnsupportedCheckpointError(f"The model is quantized with {method}, which cannot be read.")
    return model.with_tensors(_from_bitnet(model)).without_settings("quantization_config")


def _from_bitnet(model: Model) -> dict[str, LazyTensor]:
    """`bitlinear` divides by the scale. `autobitlinear` multiplies by it, and only after adding the bias."""
    divides = model.setting("quantization_config").get("linear_class") != "autobitlinear"
    tensors = dict(model.tensors)
    for name, packed in model.tensors.items():
        if not name.endswith(".weight") or packed.dtype != UINT8:
            continue
        scale = tensors.pop(f"{name}_scale", None)
        if scale is None or scale.size != 1 or scale.dtype not in FLOATS or len(packed.shape) != 2:
            raise DamagedCheckpointError(f"{name} is packed, but is not a matrix with one {name}_scale.")
        scale = cast(scale, FLOAT32, name)
        quarters = [_Quarter(FLOAT32, packed.shape, packed, scale, divides, k) for k in range(CODES_PER_BYTE)]
        tensors[name] = concat(quarters)
        if not divides and (bias := f"{name.removesuffix('weight')}bias") in tensors:
            tensors[bias] = _Times(FLOAT32, tensors[bias].shape, cast(tensors[bias], FLOAT32, bias), scale)
    return tensors


@dataclass(frozen=True)
class _Quarter(Computed):
    packed: LazyTensor
    scale: LazyTensor
    divides: bool
    number: int

    def compute(self, box: Box, out: np.ndarray) -> None:
        scale = self.scale.read().reshape(())
        fields = self.packed.read(box) >> 2 * self.number & 3
        np.multiply(fields.view(np.int8) - 1, np.float32(1) / scale if self.divides else scale, out, dtype=np.float32)


@dataclass(frozen=True)
class _Times(Computed):
    source: LazyTensor
    factor: LazyTensor

    def compute(self, box: Box, out: np.ndarray) -> None:
        np.multiply(self.source.read(box), self.factor.read().reshape(()), out)
