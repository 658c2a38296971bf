"""Turn any training checkpoint into a deployable model, in one streaming pass.

Names load on first use, so importing the package costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api.convert import consolidate, convert_to_bf16, quantize, quantize_to_1bit
    from .api.writing import Conversion
    from .core.errors import (
        CheckpointError,
        CheckpointNotFoundError,
        DamagedCheckpointError,
        OptionError,
        OutputError,
        UnsupportedCheckpointError,
    )

_MODULES = {
    ".api.convert": ("consolidate", "convert_to_bf16", "quantize", "quantize_to_1bit"),
    ".api.writing": ("Conversion",),
    ".core.errors": (
        "CheckpointError",
        "CheckpointNotFoundError",
        "DamagedCheckpointError",
        "OptionError",
        "OutputError",
        "UnsupportedCheckpointError",
    ),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
