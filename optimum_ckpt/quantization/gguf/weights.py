"""The values that a file holds, and the type of each tensor."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from gguf import GGMLQuantizationType as Type

from ...core.boxes import Box
from ...core.computed import Computed
from ...core.dtypes import BFLOAT16, FLOAT32, UINT8
from ...core.errors import UnsupportedCheckpointError, some
from ...core.model import Model
from ...core.numeric import cast
from ...formats.gguf_file import FLOAT_TYPES, Encoded
from ..bitnet import is_trained_ternary, ternary_modules, ternary_weight
from ..dequantize import dequantized
from ..limits import already_quantized
from ..selection import Request, Role, matches, matrices
from ..ternary import Ternary
from .architecture import EMBEDDING, HEAD, loadable
from .blocks import TERNARY_TYPES, encoded, fits

# The embedding and the head suffer most from coarse rounding, and are not ternary in a BitNet model.
VOCABULARY_TYPES = {Type.Q4_0: Type.Q8_0, Type.TQ1_0: Type.F16, Type.TQ2_0: Type.F16}


def encode_weights(source: Model, kind: Type, ignore: Sequence[str]) -> tuple[dict[str, Encoded], list[str]]:
    """The tensors under their transformers names, and notes."""
    if source.is_packed and not is_trained_ternary(source):
        raise already_quantized()
    model = loadable(dequantized(source))
    roles = matrices(model, Request(ignore))
    linear = [module for module, role in roles.items() if role is Role.LINEAR]
    if source.is_packed:
        ternary = [module for module in linear if source.tensors[f"{module}.weight"].dtype == UINT8]
    elif is_trained_ternary(source) or kind in TERNARY_TYPES:
        ternary = ternary_modules(model, roles)
        model = _ternarized(model, ternary)

    if kind in FLOAT_TYPES:
        wanted = dict.fromkeys((f"{module}.weight" for module in roles), kind)
    else:
        wanted = {f"{module}.weight": kind for module in (ternary if kind in TERNARY_TYPES else linear)}
        model = _noting_misfits(model, wanted, kind)
        wanted |= dict.fromkeys(_vocabulary_matrices(model, ignore), VOCABULARY_TYPES.get(kind, kind))

    tensors = {}
    for name, tensor in model.tensors.items():
        chosen = wanted.get(name, Type.F16 if len(tensor.shape) > 1 else Type.F32)
        tensors[name] = encoded(tensor, chosen if fits(tensor, chosen) else Type.F16, name)
    return tensors, list(model.notes)


def _ternarized(model: Model, modules: Collection[str]) -> Model:
    """llama.cpp scales a block by its largest weight and BitNet by the mean, so blocks get what training saw."""
    tensors = dict(model.tensors)
    for name in (f"{module}.weight" for module in modules):
        latent = tensors[name] if model.is_online_bitnet else cast(tensors[name], BFLOAT16, name)
        ternary = ternary_weight(model.with_tensors({name: latent}), name.removesuffix(".weight"))
        tensors[name] = Snapped(FLOAT32, latent.shape, ternary)
    note = f"Rounded {len(modules)} linear layers to three values each, as BitNet does."
    if not is_trained_ternary(model):
        note += " The config does not say that the model was trained for that; if it was not, this destroys it."
    return model.with_tensors(tensors).noting(note)


@dataclass(frozen=True)
class Snapped(Computed):
    """`code / scale` in float32, as a packed model gives it. The latent dtype would round the quotient."""

    ternary: Ternary

    def compute(self, box: Box, out: np.ndarray) -> None:
        from ..ternary_kernels import snap

        scale, threshold = self.ternary.value()
        cast(self.ternary.source, FLOAT32, self.ternary.name).read_into(box, out)
        snap(out.reshape(-1), scale, threshold)


def _noting_misfits(model: Model, names: Collection[str], kind: Type) -> Model:
    misfits = [name for name in names if not fits(model.tensors[name], kind)]
    reason = f"the width of {some(misfits, 1)} is not a whole number of blocks" if misfits else "none was chosen"
    if len(misfits) == len(names):
        raise UnsupportedCheckpointError(f"No linear layer can be {kind.name}: {reason}. Choose another scheme.")
    return model.noting(f"Some layers are F16 and not {kind.name}: {reason}.") if misfits else model


def _vocabulary_matrices(model: Model, ignore: Sequence[str]) -> set[str]:
    """The embedding and the head, unless ignored. A tied embedding answers to both names."""
    stored_as = {EMBEDDING: EMBEDDING, HEAD: HEAD if HEAD in model.tensors else EMBEDDING}
    ignored = [name for name in stored_as if any(matches(name.removesuffix(".weight"), each) for each in ignore)]
    return set(stored_as.values()) - {stored_as[name] for name in ignored}
