"""The model's dtype: casting to another, and keeping the config in agreement."""

from dataclasses import replace
from typing import Any

from ..core.dtypes import BY_NAME, FLOAT16, FLOAT32, FLOATS, DType
from ..core.model import Config, Model
from ..core.numeric import cast

DTYPE_KEYS = ("dtype", "torch_dtype")  # before transformers 4.56, the second

# What transformers holds in float32 in any 16-bit model, and what only in a float16 one. A test holds these to
# its classes. Router biases are spared in every family.
ROUTER_BIASES = ("e_score_correction_bias", "expert_bias")
_ROUTED = "deepseek_v2 deepseek_v3 deepseek_v32 dots1 glm4_moe glm4_moe_lite glm4v_moe ernie4_5_moe nemotron_h"
KEPT_IN_FLOAT32 = {**dict.fromkeys(_ROUTED.split(), ("gate.weight",)), "voxtral": ("embed_positions",)}
KEPT_FROM_FLOAT16 = {
    **dict.fromkeys(("t5", "mt5", "umt5", "udop", "pop2piano"), ("wo",)),
    "gpt_oss": ("post_attention_layernorm", "input_layernorm", "norm"),
    "rwkv": ("time_decay", "time_first"),
    "blip-2": ("query_tokens", "qformer"),
    "instructblip": ("query_tokens",),
}


def declared_dtype(model: Model) -> DType | None:
    if not model.is_transformers:
        return None
    names = [str(model.setting(key)).removeprefix("torch.") for key in DTYPE_KEYS]
    return next((BY_NAME[name] for name in names if BY_NAME.get(name) in FLOATS), None)


def cast_model(model: Model, dtype: DType) -> Model:
    family = model.setting("model_type")
    kept = ROUTER_BIASES + KEPT_IN_FLOAT32.get(family, ())
    kept += KEPT_FROM_FLOAT16.get(family, ()) if dtype == FLOAT16 else ()
    tensors = dict(model.tensors)
    for name, tensor in model.tensors.items():
        is_kept = dtype != FLOAT32 and any(f".{part}." in f".{name}." for part in kept)
        if tensor.dtype in FLOATS and not is_kept:
            tensors[name] = cast(tensor, dtype, name)
    return declare_dtype(model.with_tensors(tensors), dtype)


def declare_stored_dtype(model: Model) -> Model:
    """Makes the config name the dtype that the tensors have."""
    declared, stored = declared_dtype(model), model.dtype
    if declared is None or stored is None or declared == stored or model.setting("quantization_config"):
        return model
    return declare_dtype(model, stored).noting(
        f"The weights are stored in {stored}, so the config now says that. --dtype {declared} gives its former dtype."
    )


def declare_dtype(model: Model, dtype: DType) -> Model:
    return replace(model, config=_declaring(model.config, dtype)) if model.config and model.is_transformers else model


def _declaring(config: Config, dtype: DType) -> dict[str, Any]:
    edited = dict(config)
    for key, value in config.items():
        if key in DTYPE_KEYS and value is not None:
            edited[key] = dtype.name
        elif isinstance(value, dict) and "model_type" in value:  # text_config, vision_config
            edited[key] = _declaring(value, dtype)
    return edited
