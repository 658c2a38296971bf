"""The dense model that a quantized one stands for."""

from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from ..core.boxes import Box, Shape
from ..core.computed import Computed
from ..core.dtypes import FLOAT8_E4M3, FLOAT32, FLOATS, INT8, UINT8
from ..core.errors import DamagedCheckpointError, UnsupportedCheckpointError, parsing
from ..core.model import Config, Model
from ..core.numeric import cast
from ..core.tensors import LazyTensor, concat
from ..formats.weight_files import CONFIG_NAME
from .compressed_tensors import METHOD, SCHEMES
from .scaled import ENCODINGS, Restored
from .ternary import CODES_PER_BYTE


def dequantized(model: Model) -> Model:
    """Quantized weights become float32 ones under their dense names. Every other tensor is left as it is."""
    if not model.is_packed:
        return model
    method = model.setting("quantization_config").get("quant_method")
    with parsing(Path(CONFIG_NAME)):
        if (read := {"bitnet": _from_bitnet, METHOD: _from_compressed_tensors}.get(method)) is None:
            raise UnsupportedCheckpointError(f"The model is quantized with {method}, which cannot be read.")
        return model.with_tensors(read(model)).without_settings("quantization_config")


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


def _from_compressed_tensors(model: Model) -> dict[str, LazyTensor]:
    settings = model.setting("quantization_config")
    groups = [group["weights"] for group in settings["config_groups"].values() if group.get("weights")]
    formats = {group.get("format") or settings["format"] for group in settings["config_groups"].values()}
    unknown = sorted(formats - {scheme.format for scheme in SCHEMES.values()})
    unknown += [key for key in ("transform_config", "sparsity_config") if settings.get(key)]
    unknown += [name for name in model.tensors if name.endswith((".weight_zero_point", ".weight_g_idx"))]
    if unknown:
        raise UnsupportedCheckpointError(
            f"The model is quantized with {METHOD} and {unknown[0]}, which cannot be read."
        )

    tensors = dict(model.tensors)
    for name in (name.removesuffix("_scale") for name in model.tensors if name.endswith(".weight_scale")):
        codes, scales = tensors.pop(f"{name}_packed", None) or tensors.get(name), tensors.pop(f"{name}_scale")
        recorded = tensors.pop(f"{name}_shape", None)
        shape = tuple(recorded.read().tolist()) if recorded and recorded.shape == (2,) else codes and codes.shape
        if not (codes and shape and (weight := _fitting(groups, shape, codes, cast(scales, FLOAT32, name)))):
            raise DamagedCheckpointError(f"{name} and its scales fit no group of the quantization_config.")
        tensors[name] = weight
    for name, tensor in tensors.items():
        if name.endswith(".weight_packed") or (name.endswith(".weight") and tensor.dtype in (FLOAT8_E4M3, INT8)):
            raise DamagedCheckpointError(f"{name} is quantized, but has no weight_scale.")
    return tensors


def _fitting(groups: list[Config], shape: Shape, codes: LazyTensor, scales: LazyTensor) -> LazyTensor | None:
    """Targets name modules by class, so it is the tensors' shapes that tell which group a weight belongs to."""
    for group, encoding in product(groups, ENCODINGS):
        if len(shape) != 2 or (encoding.dtype, encoding.bits) != (codes.dtype, group["num_bits"]):
            continue
        rows, columns = shape
        tiles = {
            "channel": (1, columns),
            "group": (1, group.get("group_size", 0)),
            "block": group.get("block_structure"),
        }
        height, width = tiles.get(group["strategy"]) or shape
        grid = -(-rows // height), -(-columns // width)
        if codes.shape == (rows, -(-columns // encoding.per_element)) and (*scales.shape, 1, 1)[:2] == grid:
            return Restored(FLOAT32, shape, codes, scales.reshape(grid), encoding, height, width)
    return None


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
