"""PEFT adapters out of training checkpoints, which hold the live model's state dict."""

import json

import peft
import pytest
import torch
from safetensors.torch import save_file

from optimum_ckpt import DamagedCheckpointError, OptionError, consolidate

from .support.models import load, logits, save_tiny
from .support.outputs import assert_same_tensors, read_config, tensors_in

VARIANTS = {
    "plain": {"target_modules": ["q_proj", "down_proj"]},
    "some layers": {"target_modules": ["v_proj"], "layers_to_transform": [0]},
    "ranks": {"target_modules": ["q_proj", "v_proj"], "rank_pattern": {"layers.1.self_attn.v_proj": 2}},
    "dora": {"target_modules": ["o_proj"], "use_dora": True},
    "embedding": {"target_modules": ["embed_tokens", "k_proj"]},
    "whole modules": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
}


def trained(tmp_path, family="llama", **settings):
    base = save_tiny(tmp_path / "base", family, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=12, **settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    (tmp_path / "step").mkdir()
    return model.eval()


def reloaded(tmp_path, folder):
    return logits(peft.PeftModel.from_pretrained(load(tmp_path / "base"), folder))


@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize("form", ["everything", "trainable only", "as peft saves"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_without_a_saved_config_the_tensors_give_one(tmp_path, variant, form):
    model = trained(tmp_path, **VARIANTS[variant])
    state = {
        "everything": model.state_dict(),
        "trainable only": {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad},
        "as peft saves": peft.get_peft_model_state_dict(model),
    }[form]
    torch.save(state, tmp_path / "step/pytorch_model.bin")
    result = consolidate(tmp_path / "step", tmp_path / "out", lora_alpha=12)
    assert result.adapters == ["default"]
    assert torch.equal(reloaded(tmp_path, tmp_path / "out"), logits(model))
    consolidate(tmp_path / "out", tmp_path / "merged", merge_lora=True, base_model=tmp_path / "base")
    assert torch.allclose(logits(load(tmp_path / "merged")), logits(model), atol=1e-4)
    if variant == "plain":
        assert read_config(tmp_path / "out", "adapter_config.json")["target_modules"] == ["down_proj", "q_proj"]
        assert_same_tensors(tensors_in(tmp_path / "out"), peft.get_peft_model_state_dict(model))


@pytest.mark.parametrize("settings", [{"bias": "all"}, {"bias": "lora_only"}, {"use_rslora": True}], ids=str)
def test_the_saved_config_is_used(tmp_path, settings):
    model = trained(tmp_path, "qwen2", target_modules=["q_proj"], **settings)
    torch.save(model.state_dict(), tmp_path / "step/pytorch_model.bin")
    model.peft_config["default"].save_pretrained(tmp_path / "step")
    assert torch.equal(reloaded(tmp_path, consolidate(tmp_path / "step", tmp_path / "out").output), logits(model))


def test_alpha_is_never_guessed(tmp_path):
    model = trained(tmp_path, target_modules=["q_proj"])
    torch.save(model.state_dict(), tmp_path / "step/pytorch_model.bin")
    with pytest.raises(OptionError, match="--lora-alpha"):
        consolidate(tmp_path / "step", tmp_path / "out")
    (tmp_path / "step/lora_train_meta.json").write_text(
        json.dumps({"r": 4, "lora_alpha": 12, "task_type": "CAUSAL_LM"})
    )
    assert torch.equal(reloaded(tmp_path, consolidate(tmp_path / "step", tmp_path / "out").output), logits(model))


def test_several_adapters(tmp_path):
    model = trained(tmp_path, target_modules=["q_proj"])
    model.add_adapter("math", peft.LoraConfig(r=2, lora_alpha=12, target_modules=["up_proj"], init_lora_weights=False))
    model.set_adapter("math")
    torch.save(model.state_dict(), tmp_path / "step/pytorch_model.bin")
    assert consolidate(tmp_path / "step", tmp_path / "out", lora_alpha=12).adapters == ["default", "math"]
    assert torch.equal(reloaded(tmp_path, tmp_path / "out/math"), logits(model))

    with pytest.raises(OptionError, match=r"\(default, math\). Choose with --adapter"):
        consolidate(tmp_path / "out", tmp_path / "merged", merge_lora=True)
    consolidate(tmp_path / "out", tmp_path / "merged", merge_lora=True, adapter="math", base_model=tmp_path / "base")
    assert torch.allclose(logits(load(tmp_path / "merged")), logits(model), atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state, name: state.pop(name), "but lacks"),
        (lambda state, name: state.update({name: torch.empty(0)}), "empty"),
    ],
)
def test_a_broken_pair(tmp_path, change, message):
    trained(tmp_path, target_modules=["q_proj"]).save_pretrained(tmp_path / "step")
    state = tensors_in(tmp_path / "step")
    change(state, max(state))
    save_file(state, tmp_path / "step/adapter_model.safetensors")
    with pytest.raises(DamagedCheckpointError, match=message):
        consolidate(tmp_path / "step", tmp_path / "out")
