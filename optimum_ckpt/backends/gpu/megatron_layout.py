"""From Megatron's stacked and fused GPT tensors to those of Llama, Mistral, Qwen2 and Qwen3."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ...core.errors import DamagedCheckpointError, UnsupportedCheckpointError, some
from ...core.model import Model, Tensors
from ...core.settings import count_setting
from ...core.tensors import LazyTensor, concat

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
LAYER = re.compile(r"decoder\.layers\.(?:(\d+)\.)?(.+)")  # without a number, all layers are stacked on a first axis
VOCABULARY = {"embedding.word_embeddings.weight": "model.embed_tokens.weight", "output_layer.weight": "lm_head.weight"}
FINAL_NORM = "decoder.final_layernorm.weight"
WRONG_CONFIG = "The config is another model's."

# Megatron's name, and the tensors fused in it.
WEIGHTS: dict[str, tuple[str, ...]] = {
    "self_attention.linear_qkv.layer_norm_weight": ("input_layernorm.weight",),
    "mlp.linear_fc1.layer_norm_weight": ("post_attention_layernorm.weight",),
    "self_attention.q_layernorm.weight": ("self_attn.q_norm.weight",),
    "self_attention.k_layernorm.weight": ("self_attn.k_norm.weight",),
}
for _kind in ("weight", "bias"):
    WEIGHTS |= {
        f"self_attention.linear_qkv.{_kind}": tuple(f"self_attn.{role}_proj.{_kind}" for role in "qkv"),
        f"self_attention.linear_proj.{_kind}": (f"self_attn.o_proj.{_kind}",),
        f"mlp.linear_fc1.{_kind}": (f"mlp.gate_proj.{_kind}", f"mlp.up_proj.{_kind}"),
        f"mlp.linear_fc1.{_kind}_w": (f"mlp.gate_proj.{_kind}",),
        f"mlp.linear_fc1.{_kind}_v": (f"mlp.up_proj.{_kind}",),
        f"mlp.linear_fc2.{_kind}": (f"mlp.down_proj.{_kind}",),
    }

# Any other value leaves the names and shapes as they are, but makes another function of the same weights.
REQUIRED_ARGUMENTS = {
    "swiglu": True,
    "normalization": "RMSNorm",
    "rotary_percent": 1.0,
    "rotary_interleaved": False,
    "apply_layernorm_1p": False,
    "layernorm_zero_centered_gamma": False,
    "apply_residual_connection_post_layernorm": False,
    "attention_output_gate": False,
}


def check_arguments(model: Model, arguments: Mapping[str, Any]) -> None:
    """Holds the config against the run's own arguments, where it saved them."""
    for key, required in REQUIRED_ARGUMENTS.items():
        if arguments.get(key) not in (None, required):
            raise UnsupportedCheckpointError(
                f"The Megatron run had {key}={arguments[key]}, which a {model.setting('model_type')} model cannot have."
            )
    heads = arguments.get("num_attention_heads")
    groups = arguments.get("num_query_groups") if arguments.get("group_query_attention", True) else heads
    for what, recorded, given in zip(("query", "key/value"), (heads, groups), _heads(model), strict=True):
        if recorded not in (None, given):
            raise DamagedCheckpointError(
                f"The Megatron run had {recorded} {what} heads, but the config has {given}. {WRONG_CONFIG}"
            )
    theta = model.setting("rope_parameters", {}).get("rope_theta", model.setting("rope_theta"))
    epsilon = arguments.get("norm_epsilon", arguments.get("layernorm_epsilon"))
    pairs = {
        "rope_theta": (arguments.get("rotary_base"), theta),
        "rms_norm_eps": (epsilon, model.setting("rms_norm_eps")),
    }
    for key, (recorded, given) in pairs.items():
        if None not in (recorded, given) and not math.isclose(recorded, given, rel_tol=1e-6):
            raise DamagedCheckpointError(
                f"The Megatron run had {key} {recorded}, but the config has {given}. {WRONG_CONFIG}"
            )


def to_transformers(model: Model, tensors: Tensors) -> Model:
    """`model`, which has only a config so far, with `tensors` under transformers' names."""
    layered = {name: match for name in tensors if (match := LAYER.fullmatch(name)) and match[2] in WEIGHTS}
    if unknown := [name for name in tensors if name not in (*VOCABULARY, FINAL_NORM) and name not in layered]:
        raise UnsupportedCheckpointError(
            f"The checkpoint has {some(unknown)}, which a {model.setting('model_type')} model has no place for."
        )
    converted: dict[str, LazyTensor] = {}
    for name, tensor in tensors.items():
        if name in VOCABULARY:
            rows = min(tensor.shape[0], count_setting(model, "vocab_size") or tensor.shape[0])
            converted[VOCABULARY[name]] = tensor.narrow(0, 0, rows)
            if rows < tensor.shape[0]:
                model = model.noting(f"Cut {VOCABULARY[name]} from {tensor.shape[0]} padded rows to {rows}.")
        elif name == FINAL_NORM:
            converted["model.norm.weight"] = tensor
        else:
            converted |= _layers(model, layered[name][1], layered[name][2], tensor)
    return model.with_tensors(converted)


def _layers(model: Model, number: str | None, name: str, tensor: LazyTensor) -> Iterator[tuple[str, LazyTensor]]:
    if not _is_called_for(model, name):
        raise DamagedCheckpointError(f"The Megatron layers have {name}, but the config's do not. {WRONG_CONFIG}")
    targets = WEIGHTS[name]
    for layer, fused in enumerate(tensor.unbind()) if number is None else [(int(number), tensor)]:
        parts = _split_qkv(model, name, fused) if len(targets) == 3 else fused.chunk(len(targets))
        yield from ((f"model.layers.{layer}.{target}", part) for target, part in zip(targets, parts, strict=True))


def _is_called_for(model: Model, name: str) -> bool:
    """transformers would load the model without a bias or norm that its config does not ask for."""
    kind = model.setting("model_type")
    if "_layernorm." in name:
        return bool(kind == "qwen3")
    if ".bias" not in name:
        return True
    if name.startswith("mlp."):
        return bool(kind == "llama" and model.setting("mlp_bias"))
    return "linear_qkv" in name if kind == "qwen2" else bool(kind != "mistral" and model.setting("attention_bias"))


def _heads(model: Model) -> tuple[int, int]:
    if not (heads := count_setting(model, "num_attention_heads")):
        raise DamagedCheckpointError("The config lacks num_attention_heads, without which QKV cannot be split.")
    return heads, count_setting(model, "num_key_value_heads") or heads


def _split_qkv(model: Model, name: str, fused: LazyTensor) -> list[LazyTensor]:
    """Each key/value head in turn has the rows of its queries, of its key and of its value."""
    heads, groups = _heads(model)
    size = count_setting(model, "head_dim") or count_setting(model, "hidden_size") // heads
    if heads % groups or fused.shape[0] != (heads + 2 * groups) * size:
        raise DamagedCheckpointError(
            f"{name} has {fused.shape[0]} rows, which do not fit {heads} query and {groups} key/value heads of "
            f"size {size}. {WRONG_CONFIG}"
        )
    split = [group.split([heads // groups * size, size, size]) for group in fused.chunk(groups)]
    return [concat(parts) for parts in zip(*split, strict=True)]
