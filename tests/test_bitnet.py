import copy

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from transformers.integrations.bitnet import WeightQuant, pack_weights, unpack_weights

from optimum_ckpt import (
    DamagedCheckpointError,
    OptionError,
    OutputError,
    UnsupportedCheckpointError,
    consolidate,
    convert_to_bf16,
    quantize,
    quantize_to_1bit,
)
from optimum_ckpt.core.dtypes import BFLOAT16, FLOAT32
from optimum_ckpt.quantization.ternary import Ternary

from .support.lazy import lazy, to_torch
from .support.models import IS_TRANSFORMERS_5, load, logits, relative_error, save_tiny, tiny_tokenizer
from .support.outputs import assert_same_tensors, bits, edit_json, read_config, tensors_in

ONLINE = {"quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": "online"}
Q_PROJ = "model.layers.0.self_attn.q_proj.weight"


def rounded(weight):
    """The formula in torch, in the weight's own dtype."""
    scale = 1 / weight.abs().mean().clamp(min=1e-5)
    return (weight * scale).round().clamp(-1, 1), scale


def ternarized(model, modules):
    model = copy.deepcopy(model)
    for name, module in model.named_modules():
        if name in modules:
            codes, scale = rounded(module.weight.data)
            module.weight.data = codes / scale
    return model


def packed_modules(folder):
    return {name.removesuffix(".weight_scale") for name in tensors_in(folder) if name.endswith(".weight_scale")}


@given(st.integers(1, 12), st.integers(3, 70), st.sampled_from([1e-9, 1e-5, 0.02, 1.0, 3e4]), st.integers(0, 999))
def test_kernels_equal_the_formula_in_bfloat16(quarter, columns, spread, seed):
    weight = torch.randn(4 * quarter, columns, generator=torch.Generator().manual_seed(seed)).mul(spread).bfloat16()
    weight[0, :2] = torch.tensor([0.0, -0.0])
    codes, scale = rounded(weight)
    ternary = Ternary.of(lazy(weight), "w", BFLOAT16)
    assert to_torch(ternary.scale()) == scale
    assert torch.equal(to_torch(ternary.packed()), pack_weights(codes.clone()))
    assert torch.equal(bits(to_torch(ternary.dense())), bits(codes / scale))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_float32_recipe_gives_the_codes_that_online_training_saw(dtype):
    weight = torch.randn(2048, 700, generator=torch.Generator().manual_seed(0)).mul(0.02).to(dtype)
    ternary = Ternary.of(lazy(weight), "w", FLOAT32)
    assert torch.equal(unpack_weights(to_torch(ternary.packed()), dtype), WeightQuant.apply(weight).sign())
    assert to_torch(ternary.scale()).item() == pytest.approx(1 / weight.double().abs().mean().item(), rel=2e-7)


def test_a_product_of_exactly_one_half_rounds_to_zero():
    weight = torch.tensor([[0.5], [-0.5], [1.5], [-1.5]]).bfloat16()
    assert to_torch(Ternary.of(lazy(weight), "w", BFLOAT16).dense()).flatten().tolist() == [0, 0, 1, -1]


@pytest.mark.skipif(not IS_TRANSFORMERS_5, reason="onebitllms fails with transformers 4")
@pytest.mark.parametrize("call", [quantize_to_1bit, convert_to_bf16])
@pytest.mark.parametrize(
    "settings",
    [{}, {"tie_word_embeddings": True}, {"dtype": torch.float32}, {"dtype": torch.float16}, {"family": "phi3"}],
    ids=str,
)
def test_equals_onebitllms(tmp_path, call, settings):
    onebitllms = pytest.importorskip("onebitllms")
    save_tiny(tmp_path / "source", **settings)
    tiny_tokenizer().save_pretrained(tmp_path / "source")
    getattr(onebitllms, call.__name__)(str(tmp_path / "source"), str(tmp_path / "theirs"))
    call(tmp_path / "source", tmp_path / "ours")
    assert_same_tensors(tensors_in(tmp_path / "ours"), tensors_in(tmp_path / "theirs"))
    assert (tmp_path / "ours/tokenizer.json").read_bytes() == (tmp_path / "source/tokenizer.json").read_bytes()


@pytest.mark.parametrize(
    ("family", "per_layer"),
    [
        *((family, 7) for family in ("llama", "qwen2", "qwen3", "gemma2", "bitnet", "granite", "olmo2")),
        *((family, 4) for family in ("phi3", "gpt_neox", "mixtral", "qwen3_moe")),
        ("qwen2_moe", 7),
        ("opt", 6),
    ],
)
def test_packed_model_loads_and_computes_the_ternary_one(tmp_path, family, per_layer):
    model = save_tiny(tmp_path / "source", family)
    result = quantize_to_1bit(tmp_path / "source", tmp_path / "out")
    modules = packed_modules(tmp_path / "out")
    assert len(modules) == 2 * per_layer
    assert "of the source's bytes stayed dense" in " ".join(result.notes)

    source, written = tensors_in(tmp_path / "source"), tensors_in(tmp_path / "out")
    dense = [name for name in source if name.removesuffix(".weight") not in modules]
    assert_same_tensors({name: written[name] for name in dense}, {name: source[name] for name in dense})
    error = relative_error(logits(load(tmp_path / "out")), logits(ternarized(model, modules)))
    assert error < 0.06
    assert error < relative_error(logits(model), logits(ternarized(model, modules))) / 3


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "mixtral"])
def test_dense_form_ternarizes_linear_weights_alone(tmp_path, family):
    save_tiny(tmp_path / "source", family)
    convert_to_bf16(tmp_path / "source", tmp_path / "out")
    expected = tensors_in(tmp_path / "source")
    for name in expected:
        if name.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight")):
            expected[name] = torch.div(*rounded(expected[name]))
    assert_same_tensors(tensors_in(tmp_path / "out"), expected)
    load(tmp_path / "out")


def test_rows_that_four_does_not_divide_stay_dense_and_are_listed(tmp_path):
    save_tiny(tmp_path / "source", intermediate_size=50)
    quantize_to_1bit(tmp_path / "source", tmp_path / "out")
    listed = read_config(tmp_path / "out")["quantization_config"]["modules_to_not_convert"]
    assert listed == ["lm_head", *(f"model.layers.{n}.mlp.{m}_proj" for n in (0, 1) for m in ("gate", "up"))]
    name = "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(tensors_in(tmp_path / "out")[name], tensors_in(tmp_path / "source")[name])
    assert logits(load(tmp_path / "out")).isfinite().all()


@pytest.mark.parametrize(
    ("family", "sizes", "settings"),
    [
        ("llama", {}, {}),
        ("qwen2", {}, {}),
        ("mixtral", {}, {"modules_to_not_convert": ["lm_head", "block_sparse_moe.gate"]}),
        ("llama", {"intermediate_size": 50}, {}),
        ("llama", {}, {"modules_to_not_convert": ["lm_head", "down_proj"]}),
        ("llama", {}, {"use_rms_norm": True}),
    ],
    ids=str,
)
def test_online_model_keeps_its_function(tmp_path, family, sizes, settings):
    save_tiny(tmp_path / "dense", family, dtype=torch.float32, **sizes)
    edit_json(tmp_path / "dense/config.json", quantization_config=ONLINE | settings)
    trained = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense").eval()
    for name, parameter in trained.named_parameters():
        if ".rms_norm." in name:
            parameter.data.uniform_(0.5, 1.5)
    trained.save_pretrained(tmp_path / "trained")

    assert quantize(tmp_path / "trained", tmp_path / "out").scheme == "bitnet"
    # Layers that had to stay unpacked no longer round their activations.
    assert relative_error(logits(load(tmp_path / "out")), logits(trained)) < (
        0.02 if sizes or family == "mixtral" else 2e-3
    )


def test_dense_form_of_an_online_model_is_not_ternarized_again_on_loading(tmp_path):
    save_tiny(tmp_path / "source", dtype=torch.float32)
    edit_json(tmp_path / "source/config.json", quantization_config=ONLINE)
    convert_to_bf16(tmp_path / "source", tmp_path / "out")
    assert "quantization_config" not in read_config(tmp_path / "out")
    assert relative_error(logits(load(tmp_path / "out")), logits(load(tmp_path / "source"))) < 0.03


def test_packing_the_dense_form_does_not_shrink_its_weights(tmp_path):
    save_tiny(tmp_path / "source")
    quantize_to_1bit(tmp_path / "source", tmp_path / "direct")
    quantize_to_1bit(convert_to_bf16(tmp_path / "source", tmp_path / "dense"), tmp_path / "twice")
    direct, twice = tensors_in(tmp_path / "direct"), tensors_in(tmp_path / "twice")
    assert torch.equal(twice[Q_PROJ], direct[Q_PROJ])
    assert twice[f"{Q_PROJ}_scale"].item() == pytest.approx(direct[f"{Q_PROJ}_scale"].item(), rel=2**-7)


def test_neuron_shards_become_bitnet_in_one_pass(case, tmp_path):
    folder = case("neuron/qwen3-tp4-gqa-fused-tied")
    result = quantize(folder / "checkpoint/shards", scheme="BitNet")
    assert result.output == folder / "checkpoint-quantized"
    quantize_to_1bit(folder / "expected", tmp_path / "expected")
    assert_same_tensors(tensors_in(result.output), tensors_in(tmp_path / "expected"))
    load(result)


def test_ignored_modules_stay_dense(tmp_path):
    save_tiny(tmp_path / "source")
    quantize_to_1bit(tmp_path / "source", tmp_path / "out", ignore=["layers.0", "down_proj", "re:.*[qkv]_proj"])
    assert packed_modules(tmp_path / "out") == {
        f"model.layers.1.{m}_proj" for m in ("self_attn.o", "mlp.gate", "mlp.up")
    }
    load(tmp_path / "out")
    with pytest.raises(OptionError, match="matches no module"):
        quantize_to_1bit(tmp_path / "source", tmp_path / "typo", ignore="dwon_proj")


@pytest.mark.parametrize("settings", [{"is_bitnet_config": True}, {"family": "bitnet"}], ids=str)
def test_scheme_defaults_to_bitnet_where_the_config_says_so(tmp_path, settings):
    save_tiny(tmp_path / "source", **settings)
    assert quantize(tmp_path / "source").scheme == "bitnet"
    assert len(packed_modules(tmp_path / "source-quantized")) == 14


def test_any_other_model_needs_a_scheme(tmp_path):
    save_tiny(tmp_path / "source")
    with pytest.raises(OptionError, match="bitnet, bitnet-bf16"):
        quantize(tmp_path / "source")


def test_refuses_a_model_with_nothing_to_quantize(tmp_path):
    save_tiny(tmp_path / "source", "gpt2")
    with pytest.raises(UnsupportedCheckpointError, match="no linear layer"):
        quantize_to_1bit(tmp_path / "source", tmp_path / "out")


def test_a_packed_model_is_refused_but_still_consolidates(tmp_path):
    save_tiny(tmp_path / "source")
    packed = quantize_to_1bit(tmp_path / "source", tmp_path / "packed")
    with pytest.raises(UnsupportedCheckpointError, match="already quantized"):
        quantize_to_1bit(packed, tmp_path / "again")
    consolidate(packed, tmp_path / "copy", format="pytorch")
    assert_same_tensors(tensors_in(tmp_path / "copy"), tensors_in(packed.output))


def test_refuses_to_quantize_in_place(tmp_path):
    save_tiny(tmp_path)
    with pytest.raises(OutputError, match="another OUTPUT"):
        quantize_to_1bit(tmp_path, tmp_path, overwrite=True)


@pytest.mark.parametrize("call", [quantize_to_1bit, convert_to_bf16])
@pytest.mark.parametrize("name", [Q_PROJ, "model.norm.weight", "model.embed_tokens.weight"])
@pytest.mark.parametrize("value", [float("nan"), float("-inf")])
def test_refuses_weights_that_are_not_finite(tmp_path, call, name, value):
    state = save_tiny(tmp_path / "source").state_dict()
    state[name].view(-1)[5] = value
    save_file(state, tmp_path / "source/model.safetensors")
    with pytest.raises(DamagedCheckpointError, match=f"{name} holds NaN or infinity"):
        call(tmp_path / "source", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
