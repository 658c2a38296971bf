"""GGUF, the single-file format of llama.cpp. This module is cheap to import; the work loads on first use."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from ...core.errors import OptionError
from ...core.model import Model
from ...core.tensors import LazyTensor

# Each kind of file, with llama.cpp's number for it.
GGUF_SCHEMES = {"q8_0": 7, "q4_0": 2, "tq1_0": 36, "tq2_0": 37}
KINDS = {"f32": 0, "f16": 1, "bf16": 32, **GGUF_SCHEMES}


def to_gguf(
    model: Model, kind: str, *, ignore: Sequence[str] = (), pre_tokenizer: str | None = None
) -> tuple[LazyTensor, Model]:
    """The content of the file, and the model as written there."""
    _require_library()
    from .conversion import convert

    return convert(model, kind, ignore, pre_tokenizer)


def from_gguf(path: Path) -> Model:
    """The weights of a file of ours in float32, named and ordered as transformers has them."""
    _require_library()
    from .conversion import restore

    return restore(path)


def _require_library() -> None:
    if find_spec("gguf") is None:
        raise OptionError("GGUF needs the gguf package. Install the `gguf` extra, or: pip install gguf")
