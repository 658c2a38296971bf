"""Modules are chosen by name, so real classes must confirm the choice: they load, and compute the same function."""

import pytest
import torch
import transformers
from safetensors.torch import save_file

from optimum_ckpt import UnsupportedCheckpointError, quantize
from optimum_ckpt.core.model import Model
from optimum_ckpt.quantization.dequantize import dequantized
from optimum_ckpt.quantization.limits import LOADABLE
from optimum_ckpt.quantization.selection import Request, Role, matrices

from .support.lazy import lazy, to_torch
from .support.models import IS_TRANSFORMERS_5, SIZES, TOKENS, load, relative_error
from .support.outputs import edit_json, read_config, tensors_in

TEXT = SIZES | {"intermediate_size": 64}
VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"image_size": 16, "patch_size": 8}
MAMBA = {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False, "mamba_d_state": 4}
MLA = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
MLA |= {"num_key_value_heads": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}  # both experts, so that no choice can flip
SEQ2SEQ = {"vocab_size": 96, "d_model": 32}
STACKS = {
    f"{stack}_{key}": size
    for stack in ("encoder", "decoder")
    for key, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 64}.items()
}

# The settings of each class, and how many of its layers are linear ones of a block, outside and inside routed experts.
CASES = {
    "DeepseekV3ForCausalLM": (TEXT | MLA | ROUTED | {"n_routed_experts": 2}, 16, 6),
    "Qwen2MoeForCausalLM": (TEXT | ROUTED | {"num_experts": 2, "shared_expert_intermediate_size": 32}, 14, 12),
    "PhimoeForCausalLM": (TEXT | {"num_local_experts": 2}, 8, 12),
    "JambaForCausalLM": (TEXT | MAMBA | {"num_experts": 2}, 7, 6),
    "BioGptForCausalLM": (TEXT, 12, 0),
    "BertForMaskedLM": (TEXT, 12, 0),
    "BartForConditionalGeneration": (SEQ2SEQ | STACKS, 16, 0),
    "T5ForConditionalGeneration": (SEQ2SEQ | {"d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4}, 14, 0),
    "LlavaForConditionalGeneration": (
        {"text_config": TEXT | {"model_type": "llama"}, "vision_config": VISION, "image_token_index": 95},
        14,
        0,
    ),
    "Gemma3ForConditionalGeneration": (
        {"text_config": TEXT | {"head_dim": 8}, "vision_config": VISION, "mm_tokens_per_image": 4},
        14,
        0,
    ),
    "Llama4ForCausalLM": (TEXT | {"head_dim": 8, "num_local_experts": 2, "num_experts_per_tok": 2}, 14, 12),
}


def save(folder, name, settings):
    model_class = getattr(transformers, name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**settings))
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(0, 0.08)
    model.to(torch.bfloat16).save_pretrained(folder)
    return model_class


@torch.no_grad()
def outputs(folder, model_class):
    model = load(folder, model_class, dtype=torch.float32)
    inputs = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    model.config.use_cache = False
    return model(input_ids=TOKENS, **inputs).logits


def scaled_modules(folder):
    return {name.removesuffix(".weight_scale") for name in tensors_in(folder) if name.endswith(".weight_scale")}


def needs(scheme):
    if scheme != "bitnet":
        pytest.importorskip("compressed_tensors")


@pytest.mark.parametrize("scheme", ["bitnet", "int8"])
@pytest.mark.parametrize("name", CASES)
def test_loads_and_computes_the_same_function(tmp_path, name, scheme):
    needs(scheme)
    settings, linears, experts = CASES[name]
    source, out = tmp_path / "source", tmp_path / "out"
    model_class = save(source, name, settings)
    scheme = scheme if scheme == "bitnet" else "w8a8" if name.startswith("T5") else "w8a16"
    quantize(source, out, scheme=scheme)
    assert len(scaled_modules(out)) == linears + (0 if scheme == "bitnet" else experts)
    if scheme == "bitnet":
        stored = Model({key: lazy(tensor) for key, tensor in tensors_in(out).items()}, read_config(out))
        ternary = {key: to_torch(tensor) for key, tensor in dequantized(stored).tensors.items()}
        save_file(ternary, source / "model.safetensors", {"format": "pt"})
    assert relative_error(outputs(out, model_class), outputs(source, model_class)) < 0.05


@pytest.mark.parametrize("scheme", ["bitnet", "w4a16"])
def test_ignored_layers_are_found_under_the_loaders_own_names(tmp_path, scheme):
    needs(scheme)
    name = "LlavaForConditionalGeneration"
    model_class = save(tmp_path / "source", name, CASES[name][0])
    quantize(tmp_path / "source", tmp_path / "out", scheme=scheme, ignore=["layers.1", "down_proj"])
    assert len(scaled_modules(tmp_path / "out")) == 6
    assert outputs(tmp_path / "out", model_class).isfinite().all()


def test_experts_that_stay_stacked_must_be_ignored(tmp_path):
    settings = TEXT | {"head_dim": 8, "num_local_experts": 2, "num_experts_per_tok": 2}
    model_class = save(tmp_path / "source", "GptOssForCausalLM", settings)
    with pytest.raises(UnsupportedCheckpointError, match=r"holds all of a layer's experts.*--ignore experts\.$"):
        quantize(tmp_path / "source", tmp_path / "out", scheme="w8a16")
    quantize(tmp_path / "source", tmp_path / "out", scheme="w8a16", ignore="experts")
    assert len(scaled_modules(tmp_path / "out")) == 8
    needs("w8a16")
    assert relative_error(outputs(tmp_path / "out", model_class), outputs(tmp_path / "source", model_class)) < 0.05


@pytest.mark.parametrize(
    ("name", "settings", "scheme", "message"),
    [
        ("MambaForCausalLM", TEXT, "fp8", "no linear layer"),
        ("GPT2LMHeadModel", TEXT, "fp8", "Conv1D"),
        ("FalconForCausalLM", TEXT, "w4a16", "a falcon model in w4a16. Use --scheme fp8 or w8a8"),
        ("RwkvForCausalLM", TEXT, "bitnet", "a rwkv model in bitnet"),
    ],
)
def test_refuses_what_would_not_load(tmp_path, name, settings, scheme, message):
    save(tmp_path / "source", name, settings)
    with pytest.raises(UnsupportedCheckpointError, match=message):
        quantize(tmp_path / "source", tmp_path / "out", scheme=scheme)


@pytest.mark.skipif(not IS_TRANSFORMERS_5, reason="most of these families are newer")
def test_limits_name_real_families():
    assert [family for family in LOADABLE if family not in transformers.CONFIG_MAPPING] == []


def test_conv1d_layers_stay_dense_inside_another_model():
    names = ["encoder.layer.0.attention.query", "decoder.transformer.h.0.attn.c_proj"]
    config = {"model_type": "encoder-decoder", "decoder": {"model_type": "gpt2"}}
    model = Model({f"{name}.weight": lazy(torch.ones(4, 4)) for name in names}, config)
    assert list(matrices(model, Request()).values()) == [Role.LINEAR, Role.OTHER]


def test_says_which_layers_of_an_online_model_it_did_not_recognize(tmp_path):
    save(tmp_path / "source", "JambaForCausalLM", CASES["JambaForCausalLM"][0])
    online = {"quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": "online"}
    for skipped, is_noted in (
        (["lm_head"], True),
        (["lm_head", "in_proj", "out_proj", "x_proj", "dt_proj", "router"], False),
    ):
        edit_json(tmp_path / "source/config.json", quantization_config=online | {"modules_to_not_convert": skipped})
        result = quantize(tmp_path / "source", tmp_path / "out", dry_run=True)
        assert ("stayed as stored" in " ".join(result.notes)) == is_noted
