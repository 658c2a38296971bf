"""Tiny random transformers models."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

IS_TRANSFORMERS_5 = int(transformers.__version__.split(".")[0]) >= 5
SIZES = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILY_SIZES = {
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 4},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 24},
    "qwen3_moe": EXPERTS,
    **{family: {"head_dim": 16} for family in ("qwen3", "gemma", "gemma2", "gemma3_text")},
}
TOKENS = torch.arange(3, 27).view(2, 12)


def tiny_model(family="llama", dtype=torch.bfloat16, seed=0, **settings):
    """Every parameter is random, so that a lost bias or norm shows."""
    config = transformers.AutoConfig.for_model(family, **(SIZES | FAMILY_SIZES.get(family, {}) | settings))
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1.0 if "norm" in name and name.endswith("weight") else 0.0, 0.08)
    model.config.architectures, model.config.dtype = [type(model).__name__], dtype
    for parameter in model.parameters():  # `to` would also round the rotary frequencies
        parameter.data = parameter.data.to(dtype)
    return model.eval()


def tiny_tokenizer():
    tokenizer = Tokenizer(models.WordLevel({f"t{i}": i for i in range(SIZES["vocab_size"])}, "t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="t0", eos_token="t2")


def save_tiny(folder, family="llama", **settings):
    model = tiny_model(family, **settings)
    model.save_pretrained(folder)
    return model


def load(folder, auto_class=transformers.AutoModelForCausalLM, **options):
    """Loads as a user would, but fails where transformers would only warn."""
    model, report = auto_class.from_pretrained(folder, output_loading_info=True, **({"dtype": "auto"} | options))
    assert not any(report.values()), report
    return model.eval()


@torch.no_grad()
def logits(model):
    return model(TOKENS).logits.float()


def relative_error(got, expected):
    return float((got.float() - expected.float()).norm() / expected.float().norm())
