"""The model's dtype: casting to another, and keeping the config in agreement."""

from dataclasses import replace
from typing import Any

from ..core.dtypes import BY_NAME, FLOATS, DType
from ..core.model import Config, Model
from ..core.numeric import cast

DTYPE_KEYS = ("dtype", "torch_dtype")  # before transformers 4.56, the second

# Tensors that transformers holds in float32 even in a 16-bit model.
KEPT_IN_FLOAT32 = ("e_score_correction_bias",)


def declared_dtype(model: Model) -> DType | None:
    names = [str(model.setting(key)).removeprefix("torch.") for key in DTYPE_KEYS]
    return next((BY_NAME[name] for name in names if BY_NAME.get(name) in FLOATS), None)


def cast_model(model: Model, dtype: DType) -> Model:
    tensors = {
        name: cast(tensor, dtype, name) if tensor.dtype in FLOATS and not name.endswith(KEPT_IN_FLOAT32) else tensor
        for name, tensor in model.tensors.items()
    }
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
    return model if model.config is None else replace(model, config=_declaring(model.config, dtype))


def _declaring(config: Config, dtype: DType) -> dict[str, Any]:
    edited = dict(config)
    for key, value in config.items():
        if key in DTYPE_KEYS and value is not None:
            edited[key] = dtype.name
        elif isinstance(value, dict) and "model_type" in value:  # text_config, vision_config
            edited[key] = _declaring(value, dtype)
    return edited
