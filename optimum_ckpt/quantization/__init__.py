"""Quantization schemes. Each is a function from a dense model to a quantized one."""

from collections.abc import Callable
from functools import partial

from ..core.dtypes import FLOAT8_E4M3, INT8, UINT8
from ..core.errors import OptionError
from ..core.model import Model
from . import bitnet, compressed_tensors
from .gguf import GGUF_SCHEMES
from .limits import already_quantized
from .selection import Request

SCHEMES: dict[str, Callable[[Model, Request], Model]] = {
    "bitnet": bitnet.pack,
    "bitnet-bf16": bitnet.ternarize,
    **{name: partial(compressed_tensors.compress, name) for name in compressed_tensors.SCHEMES},
}


def choose_scheme(name: str | None, model: Model) -> str:
    """A key of `SCHEMES` or of `GGUF_SCHEMES`."""
    schemes = f"{', '.join(SCHEMES)}, or for GGUF {', '.join(GGUF_SCHEMES)}"
    if name is None:
        if bitnet.is_trained_ternary(model):
            return "bitnet"
        raise OptionError(
            f"Choose a --scheme: {schemes}. The config does not say that this is a BitNet model, "
            "and the bitnet schemes destroy one that was not trained for them."
        )
    for scheme in (*SCHEMES, *GGUF_SCHEMES):
        if scheme.replace("_", "-") == name.strip().lower().replace("_", "-"):
            return scheme
    raise OptionError(f"There is no scheme {name!r}. Choose {schemes}.")


def require_quantizable(model: Model) -> None:
    if model.config is None:
        raise OptionError("Quantizing needs a config.json, and the checkpoint has none. Supply one with --config.")
    codes = (UINT8, INT8, FLOAT8_E4M3)
    if model.is_packed or any(
        name.endswith(".weight") and tensor.dtype in codes for name, tensor in model.tensors.items()
    ):
        raise already_quantized()
