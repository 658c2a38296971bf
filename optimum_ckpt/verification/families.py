"""Vouches for the common models without transformers, whose import takes seconds and over 400 MB.

It never finds fault: whatever is unusual goes to transformers' loader.
"""

import re

from ..core.dtypes import BY_NAME
from ..core.model import Model
from ..transforms.architectures import layer_count
from ..transforms.completeness import expected_shapes, family_of
from ..transforms.precision import DTYPE_KEYS

ACTIVATIONS = (None, "silu", "swish", "relu", "relu2", "gelu", "gelu_new", "gelu_pytorch_tanh")
LAYER_TYPES = {"full_attention", "sliding_attention"}
ROPE_KEYS = {
    "default": (),
    **dict.fromkeys(("linear", "dynamic", "yarn"), ("factor",)),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
MAY_BE_NULL = re.compile(
    r"\w+_(token_id|softcapping|activation)|rope_scaling|sliding_window|head_dim|n_inner|use_bidirectional_attention"
)
NEVER_WHOLE = ("_eps", "_epsilon", "_range", "_coef", "_softcapping")
QUOTED_VALUE = re.compile(r"-?\d*\.?\d+(e-?\d+)?|true|false", re.IGNORECASE)


def is_ordinary(model: Model) -> bool:
    """A causal language model with exactly its family's tensors, and none of the mistakes of an edited config."""
    if (family := family_of(model)) is None:
        return False
    stem = model.setting("model_type").removesuffix("_text").replace("_", "")
    if not re.fullmatch(f"{stem}(forcausallm|lmheadmodel)", " ".join(model.setting("architectures", [])).lower()):
        return False
    try:
        shapes = {name: tensor.shape for name, tensor in model.tensors.items()}
        is_well_typed = all(_has_usual_type(*setting) for setting in (model.config or {}).items())
        return is_well_typed and _has_usual_values(model) and dict(expected_shapes(model, family)) == shapes
    except (LookupError, TypeError, AttributeError, ArithmeticError):  # a size is left to the class, or is malformed
        return False


def _has_usual_type(key: str, value: object) -> bool:
    if value is None:
        return bool(MAY_BE_NULL.fullmatch(key))
    if isinstance(value, str):
        return value in BY_NAME if key in DTYPE_KEYS else not QUOTED_VALUE.fullmatch(value[:40])
    return not (type(value) is int and key.endswith(NEVER_WHOLE))


def _has_usual_values(model: Model) -> bool:
    ropes = [model.setting(key, {}) for key in ("rope_scaling", "rope_parameters")]
    ropes += [inner for rope in ropes for inner in rope.values() if isinstance(inner, dict)]  # per layer type
    factors = [rope[key] for rope in ropes for key in ROPE_KEYS[rope.get("rope_type", rope.get("type", "default"))]]
    layers = model.setting("layer_types")
    return (
        all(model.setting(key) in ACTIVATIONS for key in ("hidden_act", "hidden_activation", "activation_function"))
        and all(type(factor) in (int, float) for factor in factors)
        and model.setting("pad_token_id", 0) < model.setting("vocab_size")
        and not (model.setting("n_embd", 0) % model.setting("n_head", 12) or model.setting("add_cross_attention"))
        and (layers is None or (len(layers) == layer_count(model) and set(layers) <= LAYER_TYPES))
    )
