"""`consolidate` and `quantize`."""

import time
from pathlib import Path
from typing import Any

from ..backends.locate import is_hub_id, local_path, locate
from ..core.errors import OptionError, OutputError, UnsupportedCheckpointError
from ..core.model import Model
from ..quantization import SCHEMES, choose_scheme, require_quantizable
from ..quantization.selection import Request
from ..transforms.completeness import is_packed
from ..transforms.precision import cast_model, declare_stored_dtype
from .opening import open_checkpoint
from .options import Options, Place
from .writing import Conversion, Job


def consolidate(source: Place, output: Place | None = None, **options: Any) -> Conversion:
    """Joins a checkpoint into a model, or adapters, that `from_pretrained` loads. See `Options` for the keywords.

    Without `output`, the result goes into the checkpoint's folder.

        consolidate("run/checkpoint-500", "model", dtype="bfloat16")
    """
    job = _start(source, Options.parse(options))
    if job.options.scheme or job.options.ignore:
        raise OptionError("`scheme` and `ignore` are options of quantize, which also consolidates.")
    if output is None and is_hub_id(source):
        raise OptionError(f"Give an OUTPUT folder for the Hub model {source}.")
    model = _in_dtype(job.checkpoint.model, job.options)
    adapters = {name: _in_dtype(adapter, job.options) for name, adapter in job.checkpoint.adapters.items()}
    in_place = job.source if job.source.is_dir() else job.source.parent
    return job.write(model, adapters, in_place if output is None else local_path(output))


def quantize(source: Place, output: Place | None = None, **options: Any) -> Conversion:
    """Quantizes any checkpoint in one pass. See `Options` for the keywords.

    Without `output`, the result goes to `<source>-quantized`.

        quantize("run/checkpoint-500", scheme="bitnet")
    """
    job = _start(source, Options.parse(options))
    if job.checkpoint.adapters:
        raise UnsupportedCheckpointError(f"{job.source} is an adapter. Merge it into its base model first.")
    target = _beside(source, job) if output is None else local_path(output)
    if target.resolve() in (job.source.resolve(), (job.checkpoint.folder or job.source).resolve()):
        raise OutputError("A quantized model cannot share its folder with its source. Give another OUTPUT.")
    require_quantizable(job.checkpoint.model)
    scheme = choose_scheme(job.options.scheme, job.checkpoint.model)
    model = job.checkpoint.model
    model = cast_model(model, dtype) if (dtype := job.options.target_dtype) else model
    return job.write(SCHEMES[scheme](model, Request(job.options.ignored)), {}, target, scheme)


def quantize_to_1bit(input_checkpoint_path: Place, output_checkpoint_path: Place, **options: Any) -> Conversion:
    """onebitllms' call of this name: `quantize` with the `bitnet` scheme."""
    return quantize(input_checkpoint_path, output_checkpoint_path, scheme="bitnet", **options)


def convert_to_bf16(input_checkpoint_path: Place, output_checkpoint_path: Place, **options: Any) -> Conversion:
    """onebitllms' call of this name: `quantize` with the `bitnet-bf16` scheme."""
    return quantize(input_checkpoint_path, output_checkpoint_path, scheme="bitnet-bf16", **options)


def _start(source: Place, options: Options) -> Job:
    started, path = time.perf_counter(), locate(source)
    return Job(path, open_checkpoint(path, options), options, started)


def _in_dtype(model: Model, options: Options) -> Model:
    if (dtype := options.target_dtype) is None:
        return declare_stored_dtype(model)
    if is_packed(model):
        raise OptionError("--dtype cannot be applied to a model that is already quantized.")
    return cast_model(model, dtype)


def _beside(source: Place, job: Job) -> Path:
    if is_hub_id(source):
        return local_path(f"{Path(source).name}-quantized")
    named = job.checkpoint.folder or job.source if job.source.is_dir() else job.source.with_suffix("")
    return named.with_name(f"{named.name}-quantized")
