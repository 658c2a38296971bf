"""`consolidate` and `quantize`."""

import time
from pathlib import Path
from typing import Any

from ..backends.locate import as_path, is_hub_id, locate
from ..core.errors import OptionError
from .guard import guarded
from .merging import contents_of
from .opening import open_checkpoint
from .options import Options, Place
from .rendering import render, scheme_for
from .writing import Conversion, require_apart, write


@guarded
def consolidate(source: Place, output: Place | None = None, **options: Any) -> Conversion:
    """Joins a checkpoint into a model, or adapters, that `from_pretrained` loads. See `Options` for the keywords.

    Without `output`, the result goes into the checkpoint's folder.

        consolidate("run/checkpoint-500", "model", dtype="bfloat16")
    """
    started, parsed = time.perf_counter(), Options.parse(options)
    if parsed.scheme:
        raise OptionError("`scheme` is an option of quantize, which also consolidates.")
    if output is None and is_hub_id(source):
        raise OptionError(f"There is no folder {source} here. If it is a Hub model, give an OUTPUT folder.")
    checkpoint = open_checkpoint(path := locate(source), parsed)
    target = (path if path.is_dir() else path.parent) if output is None else as_path(output)
    contents = contents_of(checkpoint, parsed, merge_by_default=False)
    return write(render(contents, target, parsed, None, parsed.target_dtype), path, checkpoint, parsed, started)


@guarded
def quantize(source: Place, output: Place | None = None, **options: Any) -> Conversion:
    """Quantizes any checkpoint in one pass, merging a LoRA adapter first. See `Options` for the keywords.

    Without `output`, the result goes to `<source>-quantized`.

        quantize("run/checkpoint-500", scheme="fp8")
    """
    started, parsed = time.perf_counter(), Options.parse(options)
    checkpoint = open_checkpoint(path := locate(source), parsed)
    if output is None:
        named = Path(Path(source).name) if is_hub_id(source) else checkpoint.folder or path
        output = f"{path.with_suffix('') if path.is_file() else named}-quantized"
    contents = contents_of(checkpoint, parsed, merge_by_default=True)
    rendering = render(contents, as_path(output), parsed, scheme_for(contents, parsed), parsed.target_dtype)
    require_apart(rendering, path, checkpoint)
    return write(rendering, path, checkpoint, parsed, started)


def quantize_to_1bit(input_checkpoint_path: Place, output_checkpoint_path: Place, **options: Any) -> Conversion:
    """onebitllms' call of this name: `quantize` with the `bitnet` scheme."""
    return quantize(input_checkpoint_path, output_checkpoint_path, scheme="bitnet", **options)


def convert_to_bf16(input_checkpoint_path: Place, output_checkpoint_path: Place, **options: Any) -> Conversion:
    """onebitllms' call of this name: `quantize` with the `bitnet-bf16` scheme."""
    return quantize(input_checkpoint_path, output_checkpoint_path, scheme="bitnet-bf16", **options)
