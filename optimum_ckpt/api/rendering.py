"""From contents to a plan: the dtype, the scheme and the file format."""

from dataclasses import dataclass, replace
from pathlib import Path

from ..core.dtypes import BFLOAT16, FLOAT16, DType
from ..core.errors import OptionError, parsing
from ..core.model import Model
from ..execution.plan import Plan, plan_adapter, plan_model
from ..formats.weight_files import CONFIG_NAME, GGUF_EXTENSION, WEIGHT_FORMATS, is_gguf_name
from ..quantization import SCHEMES, choose_scheme, require_quantizable
from ..quantization.gguf import GGUF_SCHEMES, to_gguf
from ..quantization.selection import Request
from ..transforms.precision import cast_model, declare_stored_dtype
from .merging import Contents
from .options import Options

GGUF_FLOATS = {BFLOAT16: "bf16", FLOAT16: "f16"}
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
UNSHARDED = 1 << 62


@dataclass(frozen=True)
class Rendering:
    plan: Plan
    folder: Path
    contents: Contents  # as written
    scheme: str | None


def scheme_for(contents: Contents, options: Options) -> str:
    if contents.adapters:
        raise OptionError("An adapter cannot be quantized on its own. Leave out --no-merge-lora.")
    return choose_scheme(options.scheme, contents.model)


def render(contents: Contents, output: Path, options: Options, scheme: str | None, dtype: DType | None) -> Rendering:
    if scheme is None and (options.ignore or options.group_size):
        raise OptionError("--ignore and --group-size need a --scheme.")
    if output.suffix.lower() in WEIGHT_SUFFIXES and not output.is_dir():
        raise OptionError(f"OUTPUT must be a folder, for the weights and their config, not a file like {output.name}.")
    is_named_gguf = is_gguf_name(output.name) and not output.is_dir()
    is_gguf = is_named_gguf or scheme in GGUF_SCHEMES
    format = options.format.lower() if options.format else "gguf" if is_gguf else "safetensors"
    if (is_gguf and format != "gguf") or (format == "gguf" and scheme not in (None, *GGUF_SCHEMES)):
        raise OptionError(f"GGUF files, and no others, take the schemes {', '.join(GGUF_SCHEMES)}.")

    with parsing(Path(CONFIG_NAME)):
        if format == "gguf" and scheme is None:  # the type rounds the matrices, and leaves norms their precision
            kind = GGUF_FLOATS.get(dtype or contents.model.dtype or BFLOAT16, "f32")
            return _as_gguf(contents, output, is_named_gguf, options, kind)
        model = _in_dtype(contents.model, dtype, is_final=scheme is None)
        if scheme and format == "gguf":
            return _as_gguf(replace(contents, model=model), output, is_named_gguf, options, scheme)
        if scheme:
            require_quantizable(model)
            model = SCHEMES[scheme](model, Request(options.ignored, options.group_size))

    weights = WEIGHT_FORMATS[format]
    # PyTorchModelHubMixin, which loads models that are no transformers class, reads a single file.
    is_custom = model.config is not None and not model.is_transformers
    plan = plan_model(model, weights, UNSHARDED if is_custom else options.max_shard_bytes)
    adapters = {name: _in_dtype(adapter, options.target_dtype) for name, adapter in contents.adapters.items()}
    for name, adapter in adapters.items():
        plan |= plan_adapter(adapter, name, weights)
    return Rendering(plan, output, replace(contents, model=model.noting(*_missing(model)), adapters=adapters), scheme)


def _in_dtype(model: Model, dtype: DType | None, *, is_final: bool = True) -> Model:
    if dtype is None:
        return declare_stored_dtype(model) if is_final else model
    if model.is_packed:
        raise OptionError("--dtype cannot be applied to a model that is already quantized.")
    return cast_model(model, dtype)


def _as_gguf(contents: Contents, output: Path, is_file: bool, options: Options, kind: str) -> Rendering:
    if contents.adapters:
        raise OptionError("An adapter cannot be written as GGUF on its own. Pass --merge-lora.")
    if options.group_size:
        raise OptionError("--group-size does not apply to GGUF, whose types have fixed blocks.")
    content, written = to_gguf(contents.model, kind, ignore=options.ignored, pre_tokenizer=options.pre_tokenizer)
    path = output if is_file else output / f"model-{kind}{GGUF_EXTENSION}"
    plan = Plan({path.name: content}, (path.name,))
    return Rendering(plan, path.parent, replace(contents, model=written), kind)


def _missing(model: Model) -> list[str]:
    if not model.tensors:
        return []
    if model.config is None:
        return ["No config.json was found, so the output will not load yet. --config PATH_OR_ID supplies one."]
    if model.setting("vocab_size") and not any("token" in name or "vocab" in name for name in model.files):
        return ["No tokenizer was found. --config PATH_OR_ID supplies one."]
    return []
