import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

from optimum_ckpt import consolidate, export, quantize, verify
from optimum_ckpt.transforms.architectures import FAMILIES

from .support.models import save_tiny, tiny_model
from .support.outputs import cli, edit_json, tensors_in, truncate

WEIGHT = "model.layers.1.mlp.up_proj.weight"


def statuses(result):
    return {check.name: check.status for check in result.checks}


def rewrite(folder, change):
    state = {name: tensor.clone() for name, tensor in tensors_in(folder).items()}
    change(state)
    save_file(state, folder / "model.safetensors", {"format": "pt"})


def flip_bit(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("family", ["llama", "gpt2", "opt", "mixtral", "gpt_neox"])
def test_a_sound_model_passes(tmp_path, family):
    save_tiny(tmp_path, family)
    assert statuses(verify(tmp_path)) == {
        "coverage": "passed",
        "checksums": "skipped",
        "finite values": "passed",
        "model class": "passed",
    }


def test_shards_pass_and_a_flipped_bit_in_them_is_named(case):
    checkpoint = case("neuron/granite-tp2-fused-mha") / "checkpoint"
    assert set(statuses(verify(checkpoint)).values()) == {"passed"}
    path = max(checkpoint.glob("shards/model/*01_pp*.tensors/*"), key=lambda file: file.stat().st_size)
    flip_bit(path, path.stat().st_size // 2 // 4 * 4)
    (problem,) = verify(checkpoint).problems
    assert "CRC" in problem
    assert str(path) in problem


def test_damage_is_a_result(tmp_path):
    save_tiny(tmp_path)
    truncate(tmp_path / "model.safetensors")
    result = verify(tmp_path)
    assert (bool(result), statuses(result)) == (False, {"coverage": "failed"})


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_values_that_are_not_finite(tmp_path, value):
    save_tiny(tmp_path / "source")
    save_tiny(tmp_path / "model")
    rewrite(tmp_path / "model", lambda state: state[WEIGHT][-1, -1].fill_(value))
    run = cli("ckpt", "verify", tmp_path / "model", "--against", tmp_path / "source", "--json")
    assert run.returncode == 1
    assert f"NaN or infinity in {WEIGHT}" in run.stderr
    checks = json.loads(run.stdout, parse_constant=pytest.fail)["checks"]
    assert [check["name"] for check in checks if check["status"] == "failed"] == ["finite values", "against the source"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("model.decoder.layers.1.fc1.bias"), "Missing: model.decoder.layers.1.fc1.bias"),
        (lambda state: state.update(extra=torch.zeros(1)), "Not in the class: extra"),
        (lambda state: state.update({"model.decoder.layers.0.fc2.bias": torch.zeros(3)}), "Of another shape"),
    ],
)
def test_the_class_check_finds_what_no_table_knows(tmp_path, change, message):
    save_tiny(tmp_path, "opt")
    rewrite(tmp_path, change)
    assert message in " ".join(verify(tmp_path).problems)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_common_families_need_no_loader_and_the_loader_agrees(tmp_path, monkeypatch, family):
    save_tiny(tmp_path, family)
    assert statuses(verify(tmp_path, with_transformers=True))["model class"] == "passed"
    monkeypatch.setattr("optimum_ckpt.api.verify.transformers_problems", lambda model: ["It was asked."])
    assert verify(tmp_path, with_transformers=True).problems == ["It was asked."]
    assert statuses(verify(tmp_path))["model class"] == "passed"


@pytest.mark.parametrize(
    ("family", "edit"),
    [
        ("llama", {"hidden_act": "swiglu"}),
        ("llama", {"pad_token_id": 96}),
        ("llama", {"rope_scaling": {"type": "ntk", "factor": 2.0}}),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}),
        ("llama", {"rms_norm_eps": "1e-5"}),
        ("llama", {"rms_norm_eps": 1}),
        ("llama", {"use_cache": "false"}),
        ("llama", {"max_position_embeddings": None}),
        ("llama", {"dtype": "bf16"}),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}),
        ("qwen3", {"layer_types": ["full_attention"]}),
        ("gpt2", {"n_head": 5}),
        ("gpt2", {"add_cross_attention": True}),
    ],
    ids=str,
)
def test_an_edited_config_goes_to_the_loader(tmp_path, family, edit):
    save_tiny(tmp_path, family)
    edit_json(tmp_path / "config.json", **edit)
    assert verify(tmp_path).checks == verify(tmp_path, with_transformers=True).checks


def test_a_tensor_that_the_family_lacks_is_named_by_the_loader(tmp_path):
    save_tiny(tmp_path)
    rewrite(tmp_path, lambda state: state.update(extra=torch.zeros(1)))
    assert verify(tmp_path).problems == ["Not in the class: extra."]


def test_infinity_is_found_also_where_the_source_has_it(tmp_path):
    save_tiny(tmp_path)
    rewrite(tmp_path, lambda state: state[WEIGHT][0, 0].fill_(float("inf")))
    assert verify(tmp_path, tmp_path).problems == [f"NaN or infinity in {WEIGHT}."]


def test_custom_code_is_never_run(tmp_path):
    save_tiny(tmp_path)
    edit_json(tmp_path / "config.json", auto_map={"AutoConfig": "code.Config", "AutoModel": "code.Model"})
    (tmp_path / "code.py").write_text("raise SystemExit")
    assert statuses(verify(tmp_path))["model class"] == "skipped"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda folder: flip_bit(folder / "model.safetensors", -2),
            "Changed since the export (SHA-256): model.safetensors",
        ),
        (lambda folder: (folder / "generation_config.json").unlink(), "but missing: generation_config.json"),
        (lambda folder: (folder / "pytorch_model.bin").touch(), "does not list: pytorch_model.bin"),
    ],
)
def test_a_release_is_held_against_its_manifest(tmp_path, change, message):
    save_tiny(tmp_path / "source")
    release = export(tmp_path / "source", tmp_path / "release").output
    assert statuses(verify(release))["manifest"] == "passed"
    change(release)
    assert message in " ".join(verify(release).problems)


@pytest.mark.parametrize("name", ["llama-tp2-pp2-xser-tied", "lora-llama-tp2"])
def test_against_shards(case, name):
    folder = case(f"neuron/{name}")
    result = verify(folder / "expected", against=folder / "checkpoint")
    assert result.ok, result.problems
    assert {layer.relative_error for layer in result.layers} == {0}


def test_a_merged_model_against_its_adapter_and_the_base_against_it(case, tmp_path):
    folder = case("neuron/lora-llama-tp2")
    assert verify(consolidate(folder / "checkpoint", tmp_path / "merged", merge_lora=True), folder / "checkpoint").ok
    assert not verify(folder / "base", folder / "checkpoint").ok


def test_rounding_is_measured_and_anything_more_fails(tmp_path):
    model = save_tiny(tmp_path / "source", dtype=torch.float32)
    cast = consolidate(tmp_path / "source", tmp_path / "cast", dtype="bf16").output
    result, head = verify(cast, tmp_path / "source"), model.lm_head.weight.data
    assert result.ok
    assert [layer.layer for layer in result.layers] == [
        "lm_head",
        "model.embed_tokens",
        "model.layers.0",
        "model.layers.1",
        "model.norm",
    ]
    assert result.layers[0].relative_error == pytest.approx(
        float((head.bfloat16() - head).norm() / head.norm()), rel=1e-4
    )
    assert result.layers[0].max_abs_error == float((head.bfloat16() - head).abs().max())

    rewrite(cast, lambda state: state[WEIGHT].view(torch.int16)[0, 0].add_(1))
    assert WEIGHT in verify(cast, tmp_path / "source").problems[0]
    assert verify(cast, tmp_path / "source", tolerance=0.01).ok


def test_names_shapes_and_integers_count_too(tmp_path):
    for name, state in {"a": {"n": [1], "x": [1.0], "a": [1.0]}, "b": {"n": [2], "x": [1.0, 1.0], "b": [1.0]}}.items():
        save_file({key: torch.tensor(values) for key, values in state.items()}, tmp_path / f"{name}.safetensors")
    assert verify(tmp_path / "a.safetensors", tmp_path / "b.safetensors").problems == [
        "Only in the source: b.",
        "Not in the source: a.",
        "Of another shape in the source: x.",
        "Further from the source than its storage explains: n (0.5).",
    ]


@pytest.mark.parametrize(
    ("scheme", "low", "high"),
    [
        ("bitnet", 0.1, 0.6),
        ("bitnet-bf16", 0.1, 0.6),
        *((scheme, 0.005, 0.04) for scheme in ("fp8", "fp8-block")),
        *((scheme, 0.001, 0.012) for scheme in ("w8a8", "w8a16")),
        ("w4a16", 0.03, 0.15),
    ],
)
def test_every_scheme_passes_against_its_source_and_fails_against_another(tmp_path, scheme, low, high):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 4}
    save_tiny(tmp_path / "source", **sizes)
    result = verify(quantize(tmp_path / "source", tmp_path / "out", scheme=scheme), tmp_path / "source")
    assert result.ok, result.problems
    errors = {layer.layer: layer.relative_error for layer in result.layers}
    assert errors["lm_head"] == 0
    assert low < errors["model.layers.1"] < high

    rewrite(tmp_path / "source", lambda state: state.update({WEIGHT: state[WEIGHT].flip(0)}))
    assert WEIGHT in verify(tmp_path / "out", tmp_path / "source").problems[0]


def test_a_reciprocal_bitnet_scale_is_caught(tmp_path):
    save_tiny(tmp_path / "source")
    packed = quantize(tmp_path / "source", tmp_path / "out", scheme="bitnet").output
    rewrite(packed, lambda state: state[f"{WEIGHT}_scale"].reciprocal_())
    assert WEIGHT in verify(packed, tmp_path / "source").problems[0]


def test_an_encoder_decoder_with_shared_embeddings(tmp_path):
    config = transformers.T5Config(vocab_size=32, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    model = transformers.T5ForConditionalGeneration(config)
    model.save_pretrained(tmp_path / "saved")
    assert verify(tmp_path / "saved").ok


def test_the_terminal_shows_a_bar_for_each_layer(tmp_path):
    tiny_model().save_pretrained(tmp_path / "source")
    run = cli("ckpt", "verify", quantize(tmp_path / "source", scheme="bitnet"), "--against", tmp_path / "source")
    assert (run.returncode, run.stderr) == (0, "")
    assert [line.split()[0] for line in run.stdout.splitlines() if "━━━" in line] == [
        "model.layers.0",
        "model.layers.1",
    ]
