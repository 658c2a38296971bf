import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from optimum_ckpt import DamagedCheckpointError, OptionError, UnsupportedCheckpointError, consolidate, quantize
from optimum_ckpt.core import boxes
from optimum_ckpt.core.model import Model
from optimum_ckpt.quantization.compressed_tensors import SCHEMES
from optimum_ckpt.quantization.dequantize import dequantized
from optimum_ckpt.quantization.scaled import FP8

from .support.lazy import lazy, to_torch
from .support.models import TOKENS, load, logits, relative_error, save_tiny
from .support.outputs import assert_same_tensors, edit_json, read_config, tensors_in

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
SIZES = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 128, "head_dim": 32}
MOE = SIZES | {"moe_intermediate_size": 256, "num_experts_per_tok": 4}  # all experts, so that no choice can flip
WEIGHT_ERRORS = {"fp8": 0.035, "fp8-block": 0.035, "w8a8": 0.012, "w8a16": 0.012, "w4a16": 0.14}
Q_PROJ = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture(scope="session")
def library():
    return pytest.importorskip("compressed_tensors")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("llama"), **SIZES)
    return folder


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("moe"), "qwen3_moe", **MOE)
    return folder


def settings_in(folder):
    return read_config(folder)["quantization_config"]


def model_in(folder):
    return Model({name: lazy(tensor) for name, tensor in tensors_in(folder).items()}, read_config(folder))


def library_scheme(name, size=128):
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme(SCHEMES[name].preset, ["Linear"])
    for arguments in filter(None, (scheme.weights, scheme.input_activations)):
        arguments.group_size = arguments.group_size and size
        arguments.block_structure = arguments.block_structure and [size, size]
    return scheme


def library_tensors(name, weight, size=128):
    """The library's scales and codes. Only the least and greatest value of each tile are found here."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = library_scheme(name, size)
    height, width = {"channel": (1, weight.shape[1]), "group": (1, size), "block": (size, size)}[
        scheme.weights.strategy
    ]
    tiles = torch.nn.functional.pad(weight, (0, 0, 0, -len(weight) % height))
    tiles = tiles.view(-1, height, weight.shape[1] // width, width)
    scale, _ = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), scheme.weights)
    compressor = BaseCompressor.get_value_from_registry(SCHEMES[name].format)
    return compressor.compress({"weight": weight, "weight_scale": scale}, scheme)


def our_tensors(name, weight, size=128):
    return {key: to_torch(tensor) for key, tensor in SCHEMES[name].tensors("weight", lazy(weight), size).items()}


@pytest.mark.parametrize("name", SCHEMES)
@given(
    dtype=st.sampled_from(DTYPES),
    size=st.sampled_from([32, 64, 128]),
    rows=st.integers(1, 150),
    groups=st.integers(1, 3),
    magnitude=st.sampled_from(["subnormal", "tiny", "usual", "huge"]),
    seed=st.integers(0, 999),
)
def test_bytes_equal_the_librarys(library, name, dtype, size, rows, groups, magnitude, seed):
    limits, generator = torch.finfo(dtype), torch.Generator().manual_seed(seed)
    spread = {"subnormal": limits.tiny / 16, "tiny": limits.tiny * 64, "usual": 0.02, "huge": limits.max / 8}[magnitude]
    weight = torch.randn(rows, size * groups, generator=generator, dtype=torch.float64) * spread
    weight *= 2.0 ** -torch.randint(0, 2, weight.shape, generator=generator).mul(seed % 20)
    weight[0, :2] = torch.tensor([0.0, -0.0])
    weight[1::7, :size] = 0
    weight[2::9] = -0.0
    weight = weight.to(dtype)
    assert_same_tensors(our_tensors(name, weight, size), library_tensors(name, weight, size))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", SCHEMES)
def test_every_tie_and_its_neighbours_round_as_in_the_library(library, name, dtype):
    """With the divisor as each row's peak, the scale is one, and the weights are what gets rounded."""
    peak = SCHEMES[name].encoding.divisor
    halves = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16).to(dtype)
    values = torch.cat([halves, halves.nextafter(halves * 2), halves.nextafter(halves * 0)])
    values = values[values.abs() <= peak]
    rows = torch.nn.functional.pad(values, (0, -len(values) % 127)).view(-1, 127)
    weight = torch.nn.functional.pad(rows, (1, 0), value=peak)
    ours = our_tensors(name, weight)
    assert (ours["weight_scale"] == 1).all()
    assert_same_tensors(ours, library_tensors(name, weight))


@pytest.mark.parametrize("name", SCHEMES)
def test_a_matrix_of_many_pieces_equals_the_librarys(library, name):
    weight = torch.randn(1100, 1152, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert_same_tensors(our_tensors(name, weight), library_tensors(name, weight))


@given(st.sampled_from(list(SCHEMES)), st.data())
def test_any_box_holds_what_the_whole_does(name, data):
    weight = lazy(torch.randn(70, 96, generator=torch.Generator().manual_seed(0)).bfloat16())
    tensors = SCHEMES[name].tensors("a.weight", weight, 32)
    config = {"quant_method": "compressed-tensors", "config_groups": {"g": SCHEMES[name].config_group("Linear", 32)}}
    restored = dequantized(Model(tensors, {"quantization_config": config})).tensors
    for tensor in (*tensors.values(), *restored.values()):
        starts = [data.draw(st.integers(0, size - 1)) for size in tensor.shape]
        box = tuple(range(a, data.draw(st.integers(a + 1, n))) for a, n in zip(starts, tensor.shape, strict=True))
        assert np.array_equal(pickle.loads(pickle.dumps(tensor)).read(box), tensor.read()[boxes.index(box)])


@pytest.mark.parametrize("name", SCHEMES)
def test_tensors_and_config_equal_the_librarys(library, llama, tmp_path, name):
    quantize(llama, tmp_path, scheme=name)
    expected = {}
    for key, tensor in tensors_in(llama).items():
        parts = library_tensors(name, tensor) if key.endswith("_proj.weight") else {"weight": tensor}
        expected |= {key.removesuffix("weight") + part: value for part, value in parts.items()}
    assert_same_tensors(tensors_in(tmp_path), expected)

    config = library.QuantizationConfig.model_validate(settings_in(tmp_path))
    ((preset, group),) = config.config_groups.items()
    assert (preset, config.ignore) == (SCHEMES[name].preset, ["lm_head", "model.embed_tokens"])
    assert group.model_dump(exclude={"format"}) == library_scheme(name).model_dump(exclude={"format"})


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", SIZES | {"tie_word_embeddings": True, "dtype": torch.float16}),
        ("qwen3", SIZES | {"intermediate_size": 192}),
        ("mixtral", MOE | {"dtype": torch.float32}),
        ("qwen3_moe", MOE),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_loads_generates_and_holds_the_weights_that_we_read_back(library, tmp_path, name, family, settings):
    save_tiny(tmp_path / "source", family, **settings)
    quantize(tmp_path / "source", tmp_path / "out", scheme=name)
    model = load(tmp_path / "out")
    assert model.generate(TOKENS, max_new_tokens=2, min_new_tokens=2).shape == (2, 14)

    source, restored = tensors_in(tmp_path / "source"), dequantized(model_in(tmp_path / "out"))
    weights = {key: to_torch(tensor).to(model.dtype) for key, tensor in restored.tensors.items()}
    assert weights.keys() == source.keys()
    for key, weight in weights.items():
        is_linear = key.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight"))
        assert 0 < relative_error(weight, source[key]) < WEIGHT_ERRORS[name] if is_linear else weight.equal(source[key])
    save_file(weights, tmp_path / "source/model.safetensors")
    activation_error = {"fp8": 0.2, "fp8-block": 0.2, "w8a8": 0.06}.get(name, 1e-6)
    assert relative_error(logits(model), logits(load(tmp_path / "source"))) < activation_error


@pytest.mark.parametrize("name", ["fp8", "w4a16"])
def test_stacked_experts_give_the_same_model(moe, tmp_path, name):
    state = tensors_in(moe)
    for layer in range(2):
        prefix = f"model.layers.{layer}.mlp.experts"
        for stack, parts in {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}.items():
            experts = [torch.cat([state.pop(f"{prefix}.{n}.{part}_proj.weight") for part in parts]) for n in range(4)]
            state[f"{prefix}.{stack}"] = torch.stack(experts)
    consolidate(moe, tmp_path / "stacked")
    save_file(state, tmp_path / "stacked/model.safetensors")
    outputs = [quantize(source, tmp_path / f"{source.name}-out", scheme=name) for source in (moe, tmp_path / "stacked")]
    assert_same_tensors(*(tensors_in(result.output) for result in outputs))


def test_experts_of_a_block_model_get_a_scale_per_row(moe, tmp_path):
    result = quantize(moe, tmp_path, scheme="fp8-block")
    written = tensors_in(tmp_path)
    assert written["model.layers.0.mlp.experts.0.up_proj.weight_scale"].shape == (256, 1)
    assert written[f"{Q_PROJ}_scale"].shape == (1, 1)
    assert "Experts have a scale per row" in " ".join(result.notes)


@pytest.mark.parametrize(
    ("name", "ignore"), [*((name, "experts") for name in SCHEMES), ("fp8-block", "layers.0"), ("w8a8", "layers.0")]
)
def test_ignored_experts_load_unchanged(library, moe, tmp_path, name, ignore):
    quantize(moe, tmp_path, scheme=name, ignore=ignore)
    got, expected = (load(folder).model.layers[0].mlp.state_dict() for folder in (tmp_path, moe))
    assert_same_tensors(got, expected)


@pytest.mark.parametrize(("name", "ignore"), [("fp8", "experts.1"), ("fp8", "up_proj"), ("w4a16", "layers.0")])
def test_refuses_to_part_experts_that_load_together(moe, tmp_path, name, ignore):
    with pytest.raises(OptionError, match="--ignore all experts"):
        quantize(moe, tmp_path / "out", scheme=name, ignore=ignore)


@pytest.mark.parametrize(("width", "size"), [(256, 128), (192, 64), (96, 32)])
def test_group_size_is_the_largest_that_fits(tmp_path, width, size):
    save_tiny(tmp_path / "source", **SIZES | {"intermediate_size": width})
    result = quantize(tmp_path / "source", tmp_path / "out", scheme="w4a16")
    (group,) = settings_in(tmp_path / "out")["config_groups"].values()
    assert group["weights"]["group_size"] == size
    assert tensors_in(tmp_path / "out")[f"{Q_PROJ}_scale"].shape == (128, 128 // size)
    assert (f"group size is {size}: model.layers.0.mlp.down_proj" in " ".join(result.notes)) == (size != 128)


def test_a_group_size_that_is_asked_for_is_used(llama, tmp_path):
    quantize(llama, tmp_path, scheme="w8a16", group_size=32)
    assert tensors_in(tmp_path)[f"{Q_PROJ}_scale"].shape == (128, 4)


@pytest.mark.parametrize(
    ("width", "options", "error", "message"),
    [
        (192, {"scheme": "w4a16", "group_size": 128}, OptionError, "down_proj has 192 inputs.*--group-size 64"),
        (192, {"scheme": "w4a16", "group_size": 48}, OptionError, "one of 128, 64, 32"),
        (192, {"scheme": "fp8", "group_size": 64}, OptionError, "does not apply"),
        (192, {"scheme": "bitnet", "group_size": 64}, OptionError, "does not apply"),
        (50, {"scheme": "w8a16"}, UnsupportedCheckpointError, "down_proj has 50 inputs.*fp8 or w8a8"),
        (50, {"scheme": "fp8-block"}, UnsupportedCheckpointError, "down_proj has 50 inputs"),
    ],
)
def test_refuses_a_group_size_that_does_not_fit(tmp_path, width, options, error, message):
    save_tiny(tmp_path / "source", **SIZES | {"intermediate_size": width})
    with pytest.raises(error, match=message):
        quantize(tmp_path / "source", tmp_path / "out", dry_run=True, **options)


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize(
    ("key", "value", "dtype"),
    [
        (Q_PROJ, float("nan"), torch.bfloat16),
        (Q_PROJ, float("-inf"), torch.float16),
        (Q_PROJ, -float("nan"), torch.float32),
        ("model.embed_tokens.weight", float("inf"), torch.bfloat16),
    ],
)
def test_refuses_weights_that_are_not_finite(llama, tmp_path, name, key, value, dtype):
    consolidate(llama, tmp_path / "source", dtype=dtype)
    state = {name: tensor.clone() for name, tensor in tensors_in(tmp_path / "source").items()}
    state[key].view(-1)[777] = value
    save_file(state, tmp_path / "source/model.safetensors")
    with pytest.raises(DamagedCheckpointError, match=f"{key} holds NaN or infinity"):
        quantize(tmp_path / "source", tmp_path / "out", scheme=name)
    assert not (tmp_path / "out").exists()


def test_dtype_is_applied_before_rounding(llama, tmp_path):
    quantize(llama, tmp_path / "direct", scheme="w4a16", dtype="float16", workers=1, max_shard_size="100KB")
    quantize(consolidate(llama, tmp_path / "half", dtype="float16"), tmp_path / "two-steps", scheme="w4a16")
    assert_same_tensors(tensors_in(tmp_path / "direct"), tensors_in(tmp_path / "two-steps"))
    assert tensors_in(tmp_path / "direct")[f"{Q_PROJ}_scale"].dtype == torch.float16


@pytest.mark.parametrize("name", ["fp8", "w4a16"])
def test_a_quantized_model_is_refused_but_still_consolidates(llama, tmp_path, name):
    result = quantize(llama, tmp_path / "out", scheme=name)
    with pytest.raises(UnsupportedCheckpointError, match="already quantized"):
        quantize(result, tmp_path / "again", scheme="w8a8")
    consolidate(result, tmp_path / "copy", format="pytorch")
    assert_same_tensors(tensors_in(tmp_path / "copy"), tensors_in(result.output))


def test_refuses_latent_bitnet_weights(llama, tmp_path):
    online = {"quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": "online"}
    edit_json(consolidate(llama, tmp_path / "source").output / "config.json", quantization_config=online)
    with pytest.raises(OptionError, match="--scheme bitnet"):
        quantize(tmp_path / "source", tmp_path / "out", scheme="fp8")


def test_float8_table_is_torchs():
    expected = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    np.testing.assert_array_equal(FP8.values()[:, 0], expected.numpy())


@pytest.mark.parametrize("linear_class", ["bitlinear", "autobitlinear"])
def test_packed_bitnet_reads_back_as_the_model_that_runs(tmp_path, linear_class):
    save_tiny(tmp_path / "source", "qwen2")
    out = quantize(tmp_path / "source", tmp_path / "out", scheme="bitnet").output
    if linear_class == "autobitlinear":
        state = {key: 1 / value if key.endswith("_scale") else value.clone() for key, value in tensors_in(out).items()}
        state = {key: value * 16 if key.endswith(".bias") else value for key, value in state.items()}
        save_file(state, out / "model.safetensors", {"format": "pt"})
        edit_json(out / "config.json", quantization_config=settings_in(out) | {"linear_class": linear_class})
    restored = dequantized(model_in(out))
    assert "quantization_config" not in restored.config
    state = {key: to_torch(tensor) for key, tensor in restored.tensors.items()}
    save_file(state, tmp_path / "source/model.safetensors", {"format": "pt"})
    assert relative_error(logits(load(out)), logits(load(tmp_path / "source"))) < 0.04


def test_a_dense_model_reads_back_as_it_is(llama):
    assert dequantized(model := model_in(llama)) is model


def test_refuses_to_read_back_what_it_does_not_know(llama, tmp_path):
    model = model_in(quantize(llama, tmp_path, scheme="w4a16").output)
    with pytest.raises(UnsupportedCheckpointError, match="gptq"):
        dequantized(model.with_settings(quantization_config={"quant_method": "gptq"}))
    with pytest.raises(UnsupportedCheckpointError, match="weight_zero_point"):
        dequantized(model.with_tensors({**model.tensors, f"{Q_PROJ}_zero_point": lazy([0])}))
    with pytest.raises(DamagedCheckpointError, match="fit no group"):
        dequantized(model.with_tensors({**model.tensors, f"{Q_PROJ}_scale": lazy(torch.ones(128, 3))}))
    with pytest.raises(DamagedCheckpointError, match="has no weight_scale"):
        dequantized(model.with_tensors({k: v for k, v in model.tensors.items() if k != f"{Q_PROJ}_scale"}))
