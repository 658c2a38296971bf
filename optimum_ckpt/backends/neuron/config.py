"""Repairs the mistakes that optimum-neuron makes in config.json."""

from ...core.model import Model
from .assembly import EMBEDDING
from .shards import Shards

# Its Granite config derives from Llama's and keeps that type; the model would load as a Llama and be wrong.
MODEL_TYPES = {"GraniteForCausalLM": "granite", "GraniteModel": "granite"}
# Its own model classes build no biases, whatever the config asks for.
BIAS_SETTINGS = {"attention_bias": ".self_attn.", "mlp_bias": ".mlp."}


def repair_config(model: Model, shards: Shards) -> Model:
    if model.config is None:
        if not shards.is_tp_size_recorded:
            return model.noting(
                "Nothing here records the number of ranks; without a config, a lost last rank would go unseen."
            )
        return model

    repairs: dict[str, object] = {}
    for architecture in model.setting("architectures", []):
        if MODEL_TYPES.get(architecture, model.setting("model_type")) != model.setting("model_type"):
            repairs["model_type"] = MODEL_TYPES[architecture]
    embedding = next((tensor for name, tensor in model.tensors.items() if EMBEDDING.search(name)), None)
    if embedding and shards.tp_size > 1 and model.setting("vocab_size") == embedding.shape[0] * shards.tp_size:
        repairs["vocab_size"] = embedding.shape[0]
    for setting, module in BIAS_SETTINGS.items():
        has_bias = any(module in name and name.endswith(".bias") for name in model.tensors)
        if model.setting(setting) and not has_bias and not shards.stages[0].is_older:
            repairs[setting] = False
    if model.setting("use_cache") is False:
        repairs["use_cache"] = True

    strays = ["_attn_implementation_autoset", *(["layerdrop"] if model.setting("layerdrop") == 0 else [])]
    changes = ", ".join(f"{key} {model.setting(key)} -> {value}" for key, value in repairs.items())
    model = model.with_settings(**repairs).without_settings(*strays)
    return model.noting(f"Repaired the config: {changes}.") if repairs else model
