"""Turn any training checkpoint into a deployable model, in one streaming pass.

Names load on first use, so importing the package costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api.convert import consolidate, convert_to_bf16, quantize, quantize_to_1bit
    from .api.export import Release, export
    from .api.inspection import Inspection, inspect_checkpoint
    from .api.verify import Verification, verify
    from .api.writing import Conversion
    from .core.errors import (
        CheckpointError,
        CheckpointNotFoundError,
        DamagedCheckpointError,
        OptionError,
        OutputError,
        UnsupportedCheckpointError,
        UploadError,
    )
    from .training.checkpoint import HuggingFaceCheckpoint
    from .training.export_callback import BitNetCallback, ExportCallback
    from .training.lisa import DynamicLayerActivationCallback

_MODULES = {
    ".api.convert": ("consolidate", "convert_to_bf16", "quantize", "quantize_to_1bit"),
    ".api.export": ("Release", "export"),
    ".api.inspection": ("Inspection", "inspect_checkpoint"),
    ".api.verify": ("Verification", "verify"),
    ".api.writing": ("Conversion",),
    ".core.errors": (
        "CheckpointError",
        "CheckpointNotFoundError",
        "DamagedCheckpointError",
        "OptionError",
        "OutputError",
        "UnsupportedCheckpointError",
        "UploadError",
    ),
    ".training.checkpoint": ("HuggingFaceCheckpoint",),
    ".training.export_callback": ("BitNetCallback", "ExportCallback"),
    ".training.lisa": ("DynamicLayerActivationCallback",),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
