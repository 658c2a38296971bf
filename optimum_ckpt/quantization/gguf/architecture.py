"""What llama.cpp must know about a model. It ignores what it has no place for, so all of that is refused here."""

import math
from typing import Any

import numpy as np
from gguf import GGUFWriter, RopeScalingType

from ...core.dtypes import FLOAT32, FLOATS
from ...core.errors import DamagedCheckpointError, OptionError, UnsupportedCheckpointError, some
from ...core.model import Model
from ...core.tensors import Constant, LazyTensor
from ...transforms.architectures import FAMILIES
from ...transforms.completeness import HARMLESS, check_complete
from ...transforms.ties import is_tied

ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"

# What transformers assumes where config.json is silent.
DEFAULT_CONTEXT = {"llama": 2048, "mistral": 131072, "qwen2": 32768, "qwen3": 32768}
DEFAULT_WINDOW, DEFAULT_THETA, DEFAULT_EPSILON = 4096, 10000.0, 1e-6

ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "yarn")
# Settings of which llama.cpp knows one value.
FIXED = {"is_causal": True, "partial_rotary_factor": 1, "per_layer_config": {}}
FIXED_IN_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "mscale_all_dim": 0}


def architecture_of(model: Model) -> str:
    if model.config is None:
        raise OptionError("GGUF needs a config.json, and the checkpoint has none. Supply one with --config.")
    family = model.setting("model_type")
    activation = model.setting("hidden_act", "relu2" if family == "bitnet" else "silu")
    if family in (*ARCHITECTURES, "bitnet") and activation not in ("silu", "swish"):
        raise _refusal(f"The model's activation is {activation}, and llama.cpp would run it with SiLU")
    if family not in ARCHITECTURES:
        raise _refusal(f"GGUF is written for {', '.join(ARCHITECTURES)} models, and this one is {family}")
    if others := [name for name in model.setting("architectures", []) if name.lower() != f"{family}forcausallm"]:
        raise _refusal(f"GGUF is written for causal language models, and this one is a {others[0]}")
    if "AutoModelForCausalLM" in model.setting("auto_map", {}):
        raise _refusal("The model has code of its own (auto_map), which llama.cpp would not run")
    if model.setting("quantization_config", {}).get("use_rms_norm"):
        raise _refusal("The model was trained with use_rms_norm, and llama.cpp has no norm inside a linear layer")
    return ARCHITECTURES[family]


def loadable(model: Model) -> Model:
    """A dense model with exactly the tensors that both transformers and llama.cpp use, in the order of its layers."""
    check_complete(model.without_settings("auto_map"))
    family = FAMILIES[model.setting("model_type")]
    try:
        names = [family.prefix + name for name, _ in family.outer(model)]
        for number in range((model.config or {})["num_hidden_layers"]):
            names += [f"{family.prefix}{family.stack}.{number}.{name}" for name, _ in family.layer(model, number)]
    except KeyError as error:
        raise DamagedCheckpointError(f"config.json lacks {error.args[0]}, which GGUF needs. Add it.") from error
    names += [HEAD] if HEAD in model.tensors or not is_tied(model) else []
    if absent := [name for name in names if name not in model.tensors or model.tensors[name].dtype not in FLOATS]:
        raise DamagedCheckpointError(f"The checkpoint has no float tensor {some(absent)}, which GGUF needs.")

    unused = sorted(name for name in model.tensors.keys() - set(names) if not HARMLESS.search(name))
    if model.setting("model_type") == "qwen3":
        unused += [name for name in names if name.endswith("o_proj.bias")]
    if unused:
        raise _refusal(f"llama.cpp has no place for {some(unused)}")
    return model.with_tensors({name: model.tensors[name] for name in names})


def describe(model: Model, writer: GGUFWriter) -> tuple[LazyTensor | None, list[str]]:
    """Adds the model's settings to `writer`. Returns the divisors of its rotary frequencies, if any, and notes."""
    hidden, heads = model.setting("hidden_size"), model.setting("num_attention_heads")
    head = model.setting("head_dim", hidden // heads)
    if writer.arch == "qwen2" and head * heads != hidden:
        raise _refusal("llama.cpp needs a Qwen2's head_dim to be hidden_size / num_attention_heads")
    if head % 2:
        raise _refusal(f"llama.cpp needs an even head_dim, and the model's is {head}")
    _require(FIXED, dict(model.config or {}))
    rope = _rope_settings(model)
    context, notes = _context(model, rope)

    writer.add_block_count(model.setting("num_hidden_layers"))
    writer.add_context_length(context)
    writer.add_vocab_size(model.setting("vocab_size"))
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(model.setting("intermediate_size"))
    writer.add_head_count(heads)
    writer.add_head_count_kv(model.setting("num_key_value_heads", heads))
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_layer_norm_rms_eps(model.setting("rms_norm_eps", DEFAULT_EPSILON))
    writer.add_rope_dimension_count(head)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        _describe_scaling(rope, writer)
    return _llama3_divisors(rope, head) if rope["rope_type"] == "llama3" else None, notes


def _positions(model: Model) -> int:
    return model.setting("max_position_embeddings", DEFAULT_CONTEXT[model.setting("model_type")])


def _rope_settings(model: Model) -> dict[str, Any]:
    """transformers 4 keeps theta beside `rope_scaling`; 5 keeps everything in `rope_parameters`."""
    given = model.setting("rope_scaling") or model.setting("rope_parameters", {})
    rope = {
        "rope_type": given.get("type", "default"),
        "rope_theta": model.setting("rope_theta", DEFAULT_THETA),
        "original_max_position_embeddings": _positions(model),
        **{key: value for key, value in given.items() if value is not None},
    }
    if any(isinstance(value, dict) for value in rope.values()):
        raise _refusal("The model has RoPE settings per layer type, and llama.cpp would use one for all")
    family, kind = model.setting("model_type"), rope["rope_type"]
    if kind not in ROPE_TYPES or (kind == "llama3" and ARCHITECTURES[family] != "llama"):
        raise _refusal(f"llama.cpp would run a {family} model without its {kind} RoPE scaling")
    _require(FIXED | FIXED_IN_YARN if kind == "yarn" else FIXED, rope)
    return rope


def _context(model: Model, rope: dict[str, Any]) -> tuple[int, list[str]]:
    """The length up to which llama.cpp computes what transformers does."""
    positions, window = _positions(model), _sliding_window(model)
    if window and window < positions:
        return window, [f"llama.cpp ignores the sliding window, so the context length is the window's {window:,}."]
    if rope["rope_type"] == "dynamic":
        return positions, [f"llama.cpp has no dynamic RoPE scaling, which begins past {positions:,} tokens."]
    return positions, []


def _sliding_window(model: Model) -> int | None:
    family, layers = model.setting("model_type"), model.setting("layer_types")
    slides = family == "mistral"
    if family.startswith("qwen") and model.setting("use_sliding_window"):
        by_number = model.setting("max_window_layers", 28) < model.setting("num_hidden_layers")
        slides = "sliding_attention" in layers if layers else by_number
    return (model.config or {}).get("sliding_window", DEFAULT_WINDOW) if slides else None


def _describe_scaling(rope: dict[str, Any], writer: GGUFWriter) -> None:
    writer.add_rope_scaling_type(RopeScalingType(rope["rope_type"]))
    writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        if "attention_factor" in rope:  # llama.cpp multiplies by YaRN's own factor, where transformers replaces that
            writer.add_rope_scaling_attn_factors(rope["attention_factor"] / (1 + 0.1 * math.log(rope["factor"])))


def _llama3_divisors(rope: dict[str, Any], head: int) -> LazyTensor:
    """Fast rotations are kept, slow ones are divided by the factor, and those between are blended."""
    wavelengths = 2 * math.pi * rope["rope_theta"] ** (np.arange(0, head, 2) / head)
    turns = rope["original_max_position_embeddings"] / wavelengths
    kept = np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (0, 1))
    divisors = 1 / (kept + (1 - kept) / rope["factor"])
    return Constant(FLOAT32, divisors.shape, divisors.astype(np.float32).tobytes())


def _require(fixed: dict[str, Any], settings: dict[str, Any]) -> None:
    for key, value in fixed.items():
        if settings.get(key) not in (None, value):
            raise _refusal(f"The config sets {key} to {settings[key]}, which llama.cpp would ignore")


def _refusal(reason: str) -> UnsupportedCheckpointError:
    return UnsupportedCheckpointError(f"{reason}. Write safetensors for another runtime instead.")
