"""Merges adapters that PEFT wrote, and holds the result to PEFT's model before and after its own merge."""

import json
import pickle
import shutil
import tracemalloc

import numpy as np
import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from optimum_ckpt import CheckpointError, consolidate, quantize
from optimum_ckpt.core import computed
from optimum_ckpt.core.dtypes import BFLOAT16
from optimum_ckpt.execution import blocks
from optimum_ckpt.transforms.lora import low_rank, panels, patterns
from optimum_ckpt.transforms.lora.low_rank import Update

from .support.lazy import lazy, to_torch
from .support.models import IS_TRANSFORMERS_5, SIZES, TOKENS, load, logits, relative_error, tiny_model, tiny_tokenizer
from .support.outputs import assert_same_tensors, cli, edit_json, read_config, tensors_in

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PREFIX = "base_model.model."
Q_PROJ = f"{PREFIX}model.layers.0.self_attn.q_proj"
ATTENTION = ["q_proj", "v_proj"]
TIED = {"tie_word_embeddings": True}
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
needs_5 = pytest.mark.skipif(not IS_TRANSFORMERS_5, reason="needs transformers 5 and its PEFT")


def train(model, folder, spread=0.05, save=(), **lora):
    """Moves every trainable value, and saves the adapter."""
    torch.manual_seed(1)
    config = peft.LoraConfig(**({"r": 4, "lora_alpha": 12, "target_modules": ATTENTION} | lora))
    adapted = peft.get_peft_model(model, config).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += spread * torch.randn_like(parameter)
    adapted.save_pretrained(folder / "adapter", **dict(save))
    return adapted


def saved_base(folder, family="llama", dtype=torch.float32, **config):
    tiny_model(family, dtype, **config).save_pretrained(folder / "base")
    return load(folder / "base")


def randomized(model):
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model.eval()


def merge(folder, **options):
    return consolidate(folder / "adapter", folder / "out", merge_lora=True, **options)


def assert_merges(folder, adapted, auto_class=transformers.AutoModelForCausalLM, like_peft=True, run=logits):
    """`like_peft` is false where PEFT's merge adds to a tied weight, and so changes what the model computes."""
    result = merge(folder)
    ours = load(folder / "out", auto_class)
    assert relative_error(run(ours), expected := run(adapted)) < 2e-5
    with adapted.disable_adapter():
        assert relative_error(run(adapted), expected) > 1e-3
    if like_peft:
        torch.testing.assert_close(ours.state_dict(), adapted.merge_and_unload().state_dict(), rtol=1e-5, atol=1e-6)
    return result


def assert_refused(folder, message, **options):
    with pytest.raises(CheckpointError, match=message):
        merge(folder, **options)
    assert not (folder / "out").exists()


def edit_tensors(path, edit):
    save_file(edit(load_file(path)), path, {"format": "pt"})


def edit_adapter(folder, edit):
    edit_tensors(folder / "adapter/adapter_model.safetensors", edit)


@pytest.fixture(scope="module")
def plain_original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    train(saved_base(folder, dtype=torch.bfloat16), folder)
    return folder


@pytest.fixture
def plain(plain_original, tmp_path):
    """A bfloat16 base and its adapter, to be edited."""
    shutil.copytree(plain_original, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path=str(tmp_path / "base"))
    return tmp_path


VARIANTS = {
    "all linear": ("llama", {}, {"target_modules": "all-linear"}),
    "regex targets": ("llama", {}, {"target_modules": r".*\.1\..*_proj"}),
    "some layers": ("llama", {}, {"layers_to_transform": [1]}),
    "first layer": ("llama", {}, {"layers_to_transform": 0}),
    "excluded": ("llama", {}, {"exclude_modules": ["layers.0.self_attn.q_proj"]}),
    "rslora": ("llama", {}, {"use_rslora": True, "rank_pattern": {"v_proj": 9}}),
    "patterns": (
        "llama",
        {},
        {
            "rank_pattern": {r"^model\.layers\.0\.self_attn\.q_proj": 2, "proj": 7, "v_proj": 6},
            "alpha_pattern": {r"layers\.[1-9]\d{0,2}\..*": 3, "q_proj": 30.5},
        },
    ),
    "dora": ("qwen2", {}, {"use_dora": True, "target_modules": "all-linear"}),
    "dora embedding": ("llama", {}, {"use_dora": True, "target_modules": ["embed_tokens", "lm_head"]}),
    "conv1d": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True}),
    "conv1d dora": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "conv1d and linear": ("gpt2", {"tie_word_embeddings": False}, {"target_modules": ["attn.c_proj", "lm_head"]}),
    "linear c_proj": ("gpt_bigcode", {}, {"target_modules": ["c_proj"]}),
    "position embedding": ("gpt2", {}, {"target_modules": ["wpe"]}),
    "embedding": ("llama", {}, {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
    "neox": ("gpt_neox", {}, {"target_modules": ["query_key_value", "embed_in", "embed_out", "lm_head"]}),
    "all biases": ("gpt2", {}, {"target_modules": ["c_attn"], "bias": "all"}),
    "lora biases": ("qwen2", {}, {"bias": "lora_only"}),
    "lora_bias": ("qwen2", {}, {"lora_bias": True, "bias": "all"}),
    "modules to save": ("llama", {}, {"modules_to_save": ["lm_head", "embed_tokens", "norm", "layers.1.mlp"]}),
    "tokens": ("llama", {}, {"trainable_token_indices": [20, 4, 5, 95, 0]}),
    "tokens by module": ("llama", {}, {"trainable_token_indices": {"embed_tokens": [4, 9], "lm_head": [7]}}),
    "gaussian": ("llama", {}, {"init_lora_weights": "gaussian"}),
    "orthogonal": ("llama", {}, {"init_lora_weights": "orthogonal"}),
    "tied": ("llama", TIED, {"task_type": "CAUSAL_LM"}),
    "expert modules": ("qwen3_moe", {}, {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
    "mixtral modules": ("mixtral", {}, {"target_modules": ["gate", "w1", "w2", "w3"]}),
    "2-d parameter": ("llama", {}, {"target_parameters": ["o_proj.weight"], "alpha_pattern": {"o_proj.weight": 2}}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant(tmp_path, variant):
    family, config, lora = VARIANTS[variant]
    if not IS_TRANSFORMERS_5 and variant in ("lora biases", "tokens by module"):
        pytest.skip("PEFT 0.17 does not save these biases, and cannot train the head's tokens")
    result = assert_merges(tmp_path, train(saved_base(tmp_path, family, **config), tmp_path, **lora))
    assert tensors_in(tmp_path / "out").keys() == tensors_in(tmp_path / "base").keys()
    assert read_config(tmp_path / "out") == read_config(tmp_path / "base")
    assert not [note for note in result.notes if "unknown" in note or "rounding" in note]


@needs_5
@pytest.mark.parametrize("start", ["mica", "nora"])
def test_newer_initialisations_that_leave_the_base_alone(tmp_path, start):
    assert_merges(tmp_path, train(saved_base(tmp_path), tmp_path, init_lora_weights=start))


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounds_once(tmp_path, dtype, dora):
    train(saved_base(tmp_path, dtype=dtype), tmp_path, target_modules="all-linear", use_dora=dora)
    exact = peft.PeftModel.from_pretrained(load(tmp_path / "base", dtype=torch.float32), tmp_path / "adapter")
    exact = exact.merge_and_unload().state_dict()
    merge(tmp_path)
    ours = load(tmp_path / "out").state_dict()
    assert {tensor.dtype for tensor in ours.values()} == {dtype}
    ties = sum(int((ours[name] != tensor.to(dtype)).sum()) for name, tensor in exact.items())
    assert ties < 20  # of 20,000: the order of a float32 sum decides a few


def test_dtype_takes_the_place_of_that_rounding(plain):
    exact = peft.PeftModel.from_pretrained(load(plain / "base", dtype=torch.float32), plain / "adapter")
    merge(plain, dtype="float32")
    torch.testing.assert_close(load(plain / "out").state_dict(), exact.merge_and_unload().state_dict())


TIES = {
    "embedding": ({"target_modules": ["embed_tokens"]}, False),
    "head": ({"target_modules": ["lm_head"]}, False),
    "both": ({"target_modules": ["embed_tokens", "lm_head"], "use_dora": True}, False),
    "saved head": ({"modules_to_save": ["lm_head"]}, False),
    "saved embedding": ({"modules_to_save": ["embed_tokens"]}, False),
    "both saved": ({"modules_to_save": ["embed_tokens", "lm_head"]}, False),
    "tokens": ({"trainable_token_indices": [4, 5, 30]}, True),
    "tokens by module": ({"trainable_token_indices": {"embed_tokens": [4, 5, 30]}}, True),
    "ensured, saved": ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
    "ensured, adapted": ({"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}, True),
    "tokens and head": ({"trainable_token_indices": [4, 5], "target_modules": ["lm_head"]}, False),
    "saved embedding and head": ({"modules_to_save": ["embed_tokens"], "target_modules": ["lm_head"]}, False),
    "embedding and saved head": ({"modules_to_save": ["lm_head"], "target_modules": ["embed_tokens"]}, False),
    "differing tokens": ({"trainable_token_indices": {"embed_tokens": [4, 5], "lm_head": [7]}}, False),
}


@pytest.mark.parametrize("resized", [False, True])
@pytest.mark.parametrize("variant", TIES)
def test_tied_head(tmp_path, variant, resized):
    lora, stays_tied = TIES[variant]
    if not IS_TRANSFORMERS_5 and variant.startswith(("ensured", "differing", "tokens and")):
        pytest.skip("needs a newer PEFT")
    if variant == "tokens and head" and resized:
        pytest.skip("PEFT does not save this embedding")
    model = saved_base(tmp_path, **TIED)
    if resized:
        model.resize_token_embeddings(101, mean_resizing=False)
    adapted = train(model, tmp_path, save={"save_embedding_layers": resized or "auto"}, **lora)
    result = assert_merges(tmp_path, adapted, like_peft=False)
    assert read_config(tmp_path / "out")["tie_word_embeddings"] == stays_tied
    assert ("lm_head.weight" not in tensors_in(tmp_path / "out")) == stays_tied
    assert any("untied" in note for note in result.notes) != stays_tied


@pytest.mark.parametrize(("family", "embedding"), [("gpt2", "wte"), ("gemma2", "embed_tokens")])
def test_a_family_that_is_tied_by_default_is_untied(tmp_path, family, embedding):
    adapted = train(saved_base(tmp_path, family), tmp_path, target_modules=[embedding])
    config = read_config(tmp_path / "base")
    config.pop("tie_word_embeddings", None)
    (tmp_path / "base/config.json").write_text(json.dumps(config))
    assert_merges(tmp_path, adapted, like_peft=False)


@pytest.mark.parametrize("size", [90, 104])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("lora", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}])
def test_resized_vocabulary(tmp_path, size, tied, lora):
    model = saved_base(tmp_path, tie_word_embeddings=tied)
    model.resize_token_embeddings(size, mean_resizing=False)
    result = assert_merges(tmp_path, train(model, tmp_path, **lora))
    assert read_config(tmp_path / "out")["vocab_size"] == size
    assert f"from 96 to {size}" in " ".join(result.notes)


def test_a_resized_head_that_peft_did_not_save_is_refused(tmp_path):
    model = saved_base(tmp_path)
    model.resize_token_embeddings(104, mean_resizing=False)
    train(model, tmp_path, target_modules=["embed_tokens"])
    edit_adapter(tmp_path, lambda tensors: {name: t for name, t in tensors.items() if "lm_head" not in name})
    assert_refused(tmp_path, r"resized.*lm_head.weight \(96\)")


def test_new_tokens_without_their_embedding_are_refused(tmp_path):
    model = saved_base(tmp_path)
    model.resize_token_embeddings(98, mean_resizing=False)
    train(model, tmp_path, trainable_token_indices=[96, 97], save={"save_embedding_layers": False})
    assert_refused(tmp_path, "token 96, 97, but model.embed_tokens.weight has 96 rows")


GPT_OSS = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8, "intermediate_size": 32}
STACKS = {
    "qwen3": ("qwen3_moe", {}, {"target_parameters": EXPERTS, "rank_pattern": {"experts.down_proj": 2}}),
    "one parameter": ("qwen2_moe", {}, {"target_parameters": ["down_proj"], "target_modules": ["q_proj"]}),
    "only square": ("qwen3_moe", {}, {"target_parameters": EXPERTS[:1]}),
    "mixtral": ("mixtral", {}, {"target_parameters": [*EXPERTS, "mlp.gate.weight"], "use_rslora": True}),
    "saved whole": ("mixtral", {}, {"modules_to_save": ["experts", "gate"]}),
    "granite": ("granitemoe", {"num_local_experts": 4}, {"target_parameters": ["gate_up_proj", "down_proj"]}),
    "gpt-oss": ("gpt_oss", GPT_OSS, {"target_parameters": EXPERTS}),
    "gpt-oss square": ("gpt_oss", GPT_OSS, {"target_parameters": EXPERTS[1:]}),
}


@pytest.mark.parametrize("variant", STACKS)
def test_fused_experts(tmp_path, variant):
    family, config, lora = STACKS[variant]
    if family != "gpt_oss" and not IS_TRANSFORMERS_5:
        pytest.skip("transformers 4 does not fuse these experts")
    assert_merges(tmp_path, train(saved_base(tmp_path, family, **config), tmp_path, **lora))
    assert tensors_in(tmp_path / "out").keys() == tensors_in(tmp_path / "base").keys()


@needs_5
@pytest.mark.parametrize("parameters", [EXPERTS, EXPERTS[:1]])
def test_fused_experts_as_peft_saved_them_before_0_19(tmp_path, parameters):
    """Its product was the transpose, so each expert's two factors change places."""

    def swapped(tensors):
        for name in [name for name in tensors if "experts" in name and "lora_A" in name]:
            a, b = tensors[name], tensors[other := name.replace("lora_A", "lora_B")]
            tensors[name] = b.unflatten(1, (-1, 4)).permute(2, 1, 0).flatten(0, 1).contiguous()
            tensors[other] = a.unflatten(0, (4, -1)).permute(2, 1, 0).flatten(1, 2).contiguous()
        return tensors

    adapted = train(saved_base(tmp_path, "qwen3_moe"), tmp_path, target_parameters=parameters)
    edit_adapter(tmp_path, swapped)
    if len(parameters) == 1:
        edit_json(tmp_path / "adapter/adapter_config.json", peft_version=None)
        assert_refused(tmp_path, "gate_up_proj are square")
    edit_json(tmp_path / "adapter/adapter_config.json", peft_version="0.18.1")
    assert_merges(tmp_path, adapted)


@pytest.mark.parametrize("targets", [["c_attn", "c_proj"], ["wte"], ["lm_head"]])
def test_gpt2_as_published_has_no_prefix(tmp_path, targets):
    saved_base(tmp_path, "gpt2")
    edit_tensors(
        tmp_path / "base/model.safetensors",
        lambda tensors: {n.removeprefix("transformer."): t for n, t in tensors.items()},
    )
    adapted = train(load(tmp_path / "base"), tmp_path, target_modules=targets)
    assert_merges(tmp_path, adapted, like_peft=len(targets) > 1)


def encoder(folder, family, saved_as):
    sizes = {"dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 4} if family == "distilbert" else {}
    torch.manual_seed(0)
    model = saved_as.from_config(transformers.AutoConfig.for_model(family, **(SIZES | sizes)))
    randomized(model).save_pretrained(folder / "base")


SEQUENCES = transformers.AutoModelForSequenceClassification
CLASSIFIERS = {
    "llama": ("llama", transformers.AutoModelForCausalLM, SEQUENCES, "SEQ_CLS"),
    "llama without a task": ("llama", transformers.AutoModelForCausalLM, SEQUENCES, None),
    "bare gpt2": ("gpt2", transformers.AutoModel, SEQUENCES, "SEQ_CLS"),
    "bare bert": ("bert", transformers.AutoModel, SEQUENCES, "SEQ_CLS"),
    "pretraining bert": ("bert", transformers.AutoModelForPreTraining, SEQUENCES, "SEQ_CLS"),
    "other labels": ("bert", SEQUENCES, SEQUENCES, "SEQ_CLS"),
    "roberta": ("roberta", transformers.AutoModelForMaskedLM, SEQUENCES, "SEQ_CLS"),
    "distilbert": ("distilbert", transformers.AutoModelForMaskedLM, SEQUENCES, "SEQ_CLS"),
    "tokens": ("bert", transformers.AutoModel, transformers.AutoModelForTokenClassification, "TOKEN_CLS"),
}


@pytest.mark.parametrize("variant", CLASSIFIERS)
def test_classification_head(tmp_path, variant):
    family, saved_as, auto_class, task = CLASSIFIERS[variant]
    encoder(tmp_path, family, saved_as)
    model = auto_class.from_pretrained(tmp_path / "base", num_labels=3, ignore_mismatched_sizes=True)
    targets = ["q_proj", "c_attn", "query", "q_lin", "word_embeddings", "embed_tokens"]
    lora = {"task_type": task, "modules_to_save": None if task else ["score"], "target_modules": targets}
    assert_merges(tmp_path, train(model, tmp_path, bias="all", **lora), auto_class)
    assert read_config(tmp_path / "out")["architectures"] == [type(model).__name__]


def test_a_pooler_that_was_never_saved_is_refused(tmp_path):
    encoder(tmp_path, "bert", transformers.AutoModelForMaskedLM)
    train(SEQUENCES.from_pretrained(tmp_path / "base"), tmp_path, task_type="SEQ_CLS", target_modules=["query"])
    assert_refused(tmp_path, "random pooler")


def test_bert_as_published_has_gamma_and_beta(tmp_path):
    encoder(tmp_path, "bert", auto_class := transformers.AutoModelForMaskedLM)
    adapted = train(load(tmp_path / "base", auto_class), tmp_path, target_modules=["query"], bias="all")
    edit_tensors(
        tmp_path / "base/model.safetensors",
        lambda tensors: {
            name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): t
            for name, t in tensors.items()
        },
    )
    assert_merges(tmp_path, adapted, auto_class)


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_adapter_for_the_backbone_of_a_model_with_a_head(tmp_path, family):
    encoder(tmp_path, family, transformers.AutoModelForPreTraining if family == "bert" else SEQUENCES)
    backbone = transformers.AutoModel.from_pretrained(tmp_path / "base")
    adapted = train(backbone, tmp_path, target_modules=["query", "q_proj", "word_embeddings"])
    merge(tmp_path)
    ours = transformers.AutoModel.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(ours.state_dict(), adapted.merge_and_unload().state_dict())


def test_encoder_decoder(tmp_path):
    auto_class = transformers.AutoModelForSeq2SeqLM
    config = transformers.T5Config(vocab_size=96, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4)
    randomized(auto_class.from_config(config)).save_pretrained(tmp_path / "base")
    train(load(tmp_path / "base", auto_class), tmp_path, target_modules=["q", "lm_head"])
    assert_refused(tmp_path, "cannot be untied")
    adapted = train(load(tmp_path / "base", auto_class), tmp_path, target_modules=["q", "v"], task_type="SEQ_2_SEQ_LM")
    assert_merges(tmp_path, adapted, auto_class, run=lambda model: model(TOKENS, decoder_input_ids=TOKENS).logits.data)


@pytest.mark.parametrize("dora", [False, True])
def test_multimodal_names_and_convolutions(tmp_path, dora):
    auto_class = transformers.AutoModelForImageTextToText
    vision = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config={"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4, **vision},
        text_config={"model_type": "llama", **SIZES},
        image_token_index=3,
    )
    randomized(auto_class.from_config(config)).save_pretrained(tmp_path / "base")
    targets = ["q_proj", "linear_1", "patch_embedding", "lm_head"]
    adapted = train(load(tmp_path / "base", auto_class), tmp_path, target_modules=targets, use_dora=dora)
    inputs = {"input_ids": torch.tensor([[1, 3, 3, 3, 3, 9]]), "pixel_values": torch.randn(1, 3, 8, 8)}
    assert_merges(tmp_path, adapted, auto_class, run=lambda model: model(**inputs).logits.data)


def test_a_base_without_a_config(tmp_path):
    adapted = train(saved_base(tmp_path, "gpt2"), tmp_path, target_modules=["c_proj"])
    (tmp_path / "base/config.json").rename(tmp_path / "config.json")
    merge(tmp_path, base_model=tmp_path / "base")
    (tmp_path / "config.json").rename(tmp_path / "out/config.json")
    assert relative_error(logits(load(tmp_path / "out")), logits(adapted)) < 2e-5


def test_each_source_of_the_base(tmp_path):
    adapted = train(saved_base(tmp_path, **TIED), tmp_path, modules_to_save=["lm_head"], use_dora=True)
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    assert "adapter_config.json" in " ".join(merge(tmp_path).notes)
    expected = tensors_in(tmp_path / "out")
    assert (tmp_path / "out/tokenizer.json").exists()

    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(CheckpointError, match="--base-model"):
        merge(tmp_path, overwrite=True)
    done = cli(
        "ckpt", "consolidate", tmp_path / "adapter", tmp_path / "a", "--merge-lora", "--base-model", tmp_path / "moved"
    )
    assert "--base-model" in done.stdout + done.stderr
    assert_same_tensors(tensors_in(tmp_path / "a"), expected)

    (tmp_path / "adapter/adapter_model.safetensors").unlink()
    torch.save(adapted.state_dict(), tmp_path / "adapter/pytorch_model.bin")
    result = consolidate(tmp_path / "adapter", tmp_path / "b", merge_lora=True, config=tmp_path / "moved")
    assert "frozen weights" in " ".join(result.notes)
    assert_same_tensors(tensors_in(tmp_path / "b"), expected)


@pytest.mark.parametrize(
    ("auto_class", "lora"),
    [
        (SEQUENCES, {"task_type": "SEQ_CLS"}),
        (transformers.AutoModelForCausalLM, {"trainable_token_indices": [4, 9]}),
        (transformers.AutoModelForCausalLM, {"target_modules": ["embed_tokens", "q_proj"], "bias": "all"}),
    ],
)
def test_frozen_weights_beside_the_adapter(tmp_path, auto_class, lora):
    saved_base(tmp_path, "qwen2", **TIED)
    adapted = train(auto_class.from_pretrained(tmp_path / "base"), tmp_path, **lora)
    (tmp_path / "adapter/adapter_model.safetensors").unlink()
    torch.save(adapted.state_dict(), tmp_path / "adapter/pytorch_model.bin")
    assert "frozen weights" in " ".join(assert_merges(tmp_path, adapted, auto_class, like_peft=False).notes)
    assert read_config(tmp_path / "out")["architectures"] == [type(adapted.get_base_model()).__name__]


NEURON = ["lora-llama-tp2", "lora-llama-tp2-pp2-named", "lora-qwen3-tp4-gqa-embed", "legacy-lora-llama-tp2"]


@pytest.mark.parametrize("name", NEURON)
def test_neuron_shards_become_a_merged_bitnet_model(case, tmp_path, name):
    folder = case(f"neuron/{name}")
    base = load(folder / "base", dtype=torch.float32)
    adapted = peft.PeftModel.from_pretrained(base, folder / "expected" / ("math" if "named" in name else ""))
    consolidate(folder / "checkpoint", tmp_path / "dense", merge_lora=True, base_model=folder / "base")
    assert relative_error(logits(load(tmp_path / "dense", dtype=torch.float32)), logits(adapted)) < 0.02

    quantize(folder / "checkpoint", tmp_path / "out", scheme="bitnet", base_model=folder / "base")
    quantize(tmp_path / "dense", tmp_path / "in-two-steps", scheme="bitnet")
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "in-two-steps"))
    assert logits(load(tmp_path / "out")).isfinite().all()


@pytest.mark.parametrize("name", ["zero3_lora_llama_w2", "zero3_trainer_lora_nofrozen_w3"])
def test_deepspeed_shards_merge_as_their_adapter_does(case, tmp_path, name):
    folder = case(f"gpu/{name}")
    options = {"merge_lora": True, "base_model": folder / "base"}
    alpha = read_config(folder / "expected", "adapter_config.json")["lora_alpha"]
    consolidate(folder / "checkpoint", tmp_path / "out", lora_alpha=alpha, **options)
    adapted = peft.PeftModel.from_pretrained(load(folder / "base", dtype=torch.float32), folder / "expected")
    assert relative_error(logits(load(tmp_path / "out", dtype=torch.float32)), logits(adapted)) < 0.02
    consolidate(folder / "expected", tmp_path / "from-adapter", **options)
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "from-adapter"))


def test_online_bitnet_is_a_dense_base(plain):
    merge(plain)
    expected = tensors_in(plain / "out")
    online = {"quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": "online"}
    edit_json(plain / "base/config.json", quantization_config=online)
    assert "online mode" in " ".join(merge(plain, overwrite=True).notes)
    assert_same_tensors(tensors_in(plain / "out"), expected)


@pytest.mark.parametrize("with_config", [True, False])
def test_a_quantized_base_is_refused(plain, with_config):
    quantize(plain / "base", plain / "packed", scheme="bitnet")
    if not with_config:
        (plain / "packed/config.json").unlink()
    assert_refused(plain, "base model is quantized", base_model=plain / "packed")


@pytest.mark.parametrize("start", ["pissa", "pissa_niter_4", "olora"])
def test_an_initialisation_that_changed_the_base_is_refused_until_converted(tmp_path, start):
    model = peft.get_peft_model(
        saved_base(tmp_path), peft.LoraConfig(target_modules=ATTENTION, init_lora_weights=start)
    )
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained(tmp_path / "initial")
    model.peft_config["default"].init_lora_weights = start
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        parameter.data += 0.05 * torch.randn_like(parameter)
    expected = logits(model.eval())
    model.save_pretrained(tmp_path / "adapter")
    assert_refused(tmp_path, f"init_lora_weights is '{start}'")

    model.save_pretrained(tmp_path / "adapter", path_initial_model_for_weight_conversion=str(tmp_path / "initial"))
    merge(tmp_path)
    assert relative_error(logits(load(tmp_path / "out")), expected) < 2e-5


def test_another_method_is_refused(tmp_path):
    config = peft.IA3Config(target_modules=ATTENTION, feedforward_modules=[])
    peft.get_peft_model(saved_base(tmp_path), config).save_pretrained(tmp_path / "adapter")
    assert_refused(tmp_path, "peft_type is IA3")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *[({"init_lora_weights": start}, start) for start in ("loftq", "corda", "lora_ga", "yet_unknown")],
        ({"peft_type": "ADALORA"}, "ADALORA"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"use_qalora": True}, "use_qalora"),
        ({"r": 8}, "_proj has rank 4, but adapter_config.json gives it 8"),
        ({"alpha_pattern": {"v_proj": "8"}}, "v_proj the alpha '8'"),
        ({"use_dora": True}, "lacks .*lora_magnitude_vector"),
        ({"lora_bias": True}, "lacks .*lora_B.bias"),
        ({"modules_to_save": ["lm_head"]}, "lacks lm_head.weight"),
        ({"trainable_token_indices": [3]}, "lacks trainable_tokens_delta"),
        ({"rank_pattern": ["q_proj"]}, "adapter_config.json is malformed"),
        ({"alpha_pattern": {"q_(proj": 1}}, "not a regular expression"),
        ({"alpha_pattern": {"((q{999}){999}){999}": 1}}, "too complex"),
        ({"alpha_pattern": {r"(.|..|.*)*(.|..|.*)*\3\4\d": 1}}, "takes too long"),
    ],
)
def test_refused_setting(plain, monkeypatch, changes, message):
    monkeypatch.setattr(patterns, "MOST_SECONDS_EACH", 0.1)
    edit_json(plain / "adapter/adapter_config.json", **changes)
    assert_refused(plain, message)


def test_an_unknown_setting_is_reported(plain):
    edit_json(plain / "adapter/adapter_config.json", use_newer_lora=True, other_config=None)
    assert "Ignored the unknown adapter setting use_newer_lora." in merge(plain).notes


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({f"{Q_PROJ}.lora_E": torch.ones(4, 1)}, "q_proj.lora_E would be left unused"),
        ({f"{Q_PROJ}.lora_magnitude_vector": torch.ones(32)}, "lora_magnitude_vector would be left unused"),
        ({f"{Q_PROJ}.base_layer.bias": torch.ones(32)}, "q_proj.bias would be left unused"),
        ({f"{PREFIX}v_head.summary.weight": torch.ones(1, 32)}, "v_head.summary.weight would be left unused"),
        ({f"{Q_PROJ}.lora_A.weight": torch.ones(0)}, "q_proj.lora_A.weight.* empty"),
        ({f"{PREFIX}lm_head.weight": torch.ones(0)}, "lm_head.weight is empty"),
        ({f"{Q_PROJ}.lora_A.weight": torch.ones(4, 16)}, r"q_proj.weight have shape \[32, 16\], but the base"),
        ({f"{PREFIX}model.norm.weight": torch.ones(16)}, r"norm.weight have shape \[16\], but the base"),
        ({f"{Q_PROJ}.lora_A.weight": torch.ones(4, 32, dtype=torch.int8)}, "stored as int8"),
        ({f"{Q_PROJ}.lora_A.weight": torch.full((4, 32), torch.nan)}, "q_proj.weight holds NaN"),
    ],
)
def test_refused_tensor(plain, extra, message):
    edit_adapter(plain, lambda tensors: tensors | extra)
    assert_refused(plain, message)


@pytest.mark.parametrize(
    ("layers", "message"), [(1, "layers.1.self_attn.._proj.weight would be left unused"), (3, "lacks model.layers.2")]
)
def test_a_base_of_another_depth_is_refused(plain, layers, message):
    saved_base(plain, num_hidden_layers=layers)
    assert_refused(plain, message)


def test_biases_that_peft_did_not_save_are_reported(tmp_path):
    train(saved_base(tmp_path, "qwen2"), tmp_path, bias="lora_only")
    edit_adapter(tmp_path, lambda tensors: {name: t for name, t in tensors.items() if not name.endswith("bias")})
    assert "does not hold model.layers.0.self_attn.q_proj.bias" in " ".join(merge(tmp_path).notes)


def test_lora_bias_needs_a_bias(tmp_path):
    train(saved_base(tmp_path), tmp_path, lora_bias=True)
    assert_refused(tmp_path, "has no bias")


def test_overflow_is_refused(tmp_path):
    train(saved_base(tmp_path, dtype=torch.float16), tmp_path, spread=300)
    assert_refused(tmp_path, "holds NaN or infinity")


@pytest.mark.parametrize(
    "lora", [{}, {"use_dora": True}, {"target_modules": ["embed_tokens"]}, {"modules_to_save": ["lm_head"]}]
)
def test_an_untrained_adapter_is_refused(tmp_path, lora):
    train(saved_base(tmp_path, dtype=torch.bfloat16, **TIED), tmp_path, spread=0, **lora)
    assert_refused(tmp_path, "would equal its base: every LoRA product is zero")


def test_untrained_factors_beside_a_trained_module_are_reported(plain):
    zeroed = {f"{PREFIX}model.norm.weight": torch.ones(32)}
    edit_adapter(plain, lambda tensors: {name: t * ("lora_A" in name) for name, t in tensors.items()} | zeroed)
    assert "only in model.norm.weight" in " ".join(merge(plain).notes)


def test_an_update_lost_in_rounding_is_never_silent(plain):
    edit_json(plain / "adapter/adapter_config.json", lora_alpha=1e-7)
    assert_refused(plain, "would equal its base: the update is lost in rounding to bfloat16")
    edit_json(plain / "adapter/adapter_config.json", lora_alpha=3e-4)
    assert "rounding undoes it" in " ".join(merge(plain).notes)
    assert "rounding" not in " ".join(merge(plain, dtype="float32", overwrite=True).notes)


def test_bytes_do_not_depend_on_blocks_or_workers(tmp_path, monkeypatch):
    model = saved_base(tmp_path, hidden_size=96, intermediate_size=600, num_hidden_layers=1)
    train(model, tmp_path, r=33, use_dora=True, target_modules=["embed_tokens", "up_proj", "down_proj"])
    merge(tmp_path, workers=1)
    expected = (tmp_path / "out/model.safetensors").read_bytes()
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 3 * 4096)
    merge(tmp_path, workers=5, overwrite=True)
    assert (tmp_path / "out/model.safetensors").read_bytes() == expected


@settings(max_examples=60)
@given(st.data(), st.integers(1, 20), st.integers(1, 1100), st.integers(1, 256), st.booleans(), st.booleans())
def test_any_box_has_the_bytes_of_the_whole(data, rows, columns, rank, dora, transposed):
    torch.manual_seed(rows * columns)
    weight, left, right = torch.randn(rows, columns), torch.randn(rows, rank), torch.randn(rank, columns)
    magnitude = torch.rand(rows) + 1
    exact = weight.double() + 0.25 * left.double() @ right.double()
    exact = exact * (magnitude / exact.norm(dim=1))[:, None] if dora else exact
    update = Update(lazy(left), lazy(right), 0.25, lazy(magnitude) if dora else None)
    if transposed:
        update, weight, exact = update.transposed(), weight.T, exact.T
    merged = update.applied(lazy(weight), lazy(weight).dtype)
    torch.testing.assert_close(to_torch(merged), exact.float(), rtol=1e-5, atol=3e-5)

    starts = [data.draw(st.integers(0, size - 1)) for size in merged.shape]
    box = tuple(range(a, data.draw(st.integers(a + 1, size))) for a, size in zip(starts, merged.shape, strict=True))
    whole = merged.read()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(computed, "PIECE", data.draw(st.integers(500, 5000)))
        patch.setattr(low_rank, "MOST_UNSHARED", data.draw(st.integers(500, 5000)))
        patch.setattr(panels, "MOST_UNSHARED", low_rank.MOST_UNSHARED)
        patch.setattr(panels, "MOST_SHARED", data.draw(st.sampled_from([5000, panels.MOST_SHARED])))
        assert pickle.loads(pickle.dumps(merged)).read(box).tobytes() == whole[np.ix_(*box)].tobytes()


def test_memory_does_not_grow_with_the_factors():
    rank, columns = 256, 1 << 16
    weight = lazy(torch.zeros(8, columns, dtype=torch.bfloat16))
    right = lazy(torch.ones(rank, columns))
    merged = Update(lazy(torch.ones(8, rank)), right, 1.0).applied(weight, BFLOAT16)
    merged.read((range(1), range(1)))  # compiles
    tracemalloc.start()
    assert (to_torch(merged) == rank).all()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < right.nbytes / 8


def test_shared_factors_are_let_go():
    weight, left = lazy(torch.zeros(2, 4096)), lazy(torch.ones(2, 128))
    sums = [Update(left, lazy(torch.full((128, 4096), n)), 1.0).applied(weight, weight.dtype) for n in (1.0, 2.0, 3.0)]
    assert [int(each.read().min()) for each in sums * 2] == [128, 256, 384] * 2
    assert len(panels._latest) == 2
    sums.clear()
    assert not panels._latest
