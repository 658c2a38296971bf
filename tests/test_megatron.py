import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from optimum_ckpt import DamagedCheckpointError, OptionError, UnsupportedCheckpointError, consolidate
from optimum_ckpt.backends import read_checkpoint
from optimum_ckpt.backends.gpu.megatron_layout import to_transformers
from optimum_ckpt.backends.hints import Hints
from optimum_ckpt.core.model import Model

from .support.dcp import megatron_state, save_megatron
from .support.lazy import lazy, to_torch
from .support.models import load, logits, save_tiny, tiny_model
from .support.outputs import assert_refused, assert_same_tensors, edit_json, tensors_in, truncate

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

TRACKER = "latest_checkpointed_iteration.txt"
RECORDED = ["megatron_llama_tp2", "megatron_qwen3_tied_tp2_pp2", "megatron_qwen3_unstacked_tp2_pp2"]


@pytest.fixture
def llama(tmp_path):
    """Megatron's tensors, and the folder with the same model."""
    return megatron_state(save_tiny(tmp_path / "expected")), tmp_path / "expected"


def assert_gives(source, expected, **options):
    output = expected.with_name("out")
    result = consolidate(source, output, **({"config": expected} | options))
    assert_same_tensors(tensors_in(output), tensors_in(expected))
    assert torch.equal(logits(load(output)), logits(load(expected)))
    return result


@pytest.mark.parametrize("name", RECORDED)
def test_recorded_case(case, name):
    folder = case(f"gpu/{name}")
    result = assert_gives(folder / "checkpoint", folder / "expected")
    assert result.source_format == "megatron"
    assert any("padded rows" in note for note in result.notes)


@pytest.mark.parametrize("stacked", [True, False])
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("mistral", {}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {}),
    ],
)
def test_families(tmp_path, family, sizes, stacked):
    model = save_tiny(tmp_path / "expected", family, **sizes)
    assert_gives(save_megatron(tmp_path / "in", megatron_state(model, stacked)), tmp_path / "expected")


@settings(max_examples=15)
@given(st.integers(1, 4), st.integers(1, 3), st.sampled_from([2, 6]), st.integers(1, 3), st.integers(0, 5))
def test_any_heads_layers_and_padding(groups, queries, size, layers, padding):
    heads = {"num_attention_heads": groups * queries, "num_key_value_heads": groups, "head_dim": size}
    model = tiny_model("qwen3", num_hidden_layers=layers, hidden_size=groups * queries * 2, **heads)
    tensors = {name: lazy(tensor) for name, tensor in megatron_state(model, padding=padding).items()}
    converted = to_transformers(Model({}, model.config.to_dict()), tensors)
    assert_same_tensors({name: to_torch(tensor) for name, tensor in converted.tensors.items()}, model.state_dict())


@pytest.mark.parametrize("common_entry", [True, False])
@pytest.mark.parametrize(("tracked", "name"), [("\ufeff20\r\n", "iter_0000020"), ("release", "release")])
def test_a_run_folder(llama, tmp_path, tracked, name, common_entry):
    tensors, expected = llama
    moments = {"optimizer.state.exp_avg.output_layer.weight": torch.ones(3), "chained_0.optimizer.x": torch.ones(3)}
    arguments = {"tensor_model_parallel_size": 1, "num_attention_heads": 4, "num_query_groups": 2, "rotary_base": 10000}
    save_megatron(tmp_path / "run" / name, tensors | moments, common_entry, **arguments)
    (tmp_path / "run/iter_0000030").mkdir()  # a save that did not finish
    (tmp_path / "run" / TRACKER).write_text(tracked)
    result = assert_gives(tmp_path / "run", expected)
    assert result.parallelism == {"ranks": 1, "tp": 1}
    assert "Left out the optimizer's state." in result.notes
    assert read_checkpoint(tmp_path / "run" / name, Hints(expected)).step == 20
    assert_refused(tmp_path / "run/iter_0000030", "no readable metadata.json", config=expected)


def test_a_config_with_another_rope_base(llama, tmp_path):
    tensors, expected = llama
    save_megatron(tmp_path / "step", tensors, rotary_base=500000)
    assert_refused(tmp_path / "step", "rope_theta 500000, but the config has 10000", config=expected)


def test_a_verl_folder_has_its_own_config(llama, tmp_path):
    tensors, expected = llama
    save_megatron(tmp_path / "step/actor/dist_ckpt", tensors)
    shutil.copytree(expected, tmp_path / "step/actor/huggingface", ignore=shutil.ignore_patterns("*.safetensors"))
    assert_gives(tmp_path / "step", expected, config=None)


@pytest.mark.parametrize("name", RECORDED)
def test_missing_ranks_and_short_files(case, name):
    folder = case(f"gpu/{name}")
    files = sorted(folder.rglob("*.distcp"))
    assert len(files) >= 4
    for file in files:
        content = file.read_bytes()
        truncate(file)
        assert_refused(folder / "checkpoint", f"{file.name} is cut short", config=folder / "expected")
        file.unlink()
        assert_refused(folder / "checkpoint", f"lacks {file.name}", config=folder / "expected")
        file.write_bytes(content)


@pytest.mark.parametrize(
    ("extra", "arguments", "match"),
    [
        ("decoder.layers.mlp.experts.experts.linear_fc1.weight", {}, "Megatron MoE"),
        ("embedding.position_embeddings.weight", {}, "position_embeddings.weight, which a llama model has no place"),
        (None, {"rotary_interleaved": True}, "rotary_interleaved"),
        (None, {"apply_layernorm_1p": True}, "apply_layernorm_1p"),
    ],
)
def test_other_models_are_refused(llama, tmp_path, extra, arguments, match):
    tensors, expected = llama
    source = save_megatron(tmp_path / "in", tensors | ({extra: torch.ones(2, 2)} if extra else {}), **arguments)
    assert_refused(source, match, UnsupportedCheckpointError, config=expected)


@pytest.mark.parametrize(
    ("changes", "match", "error"),
    [
        ({"model_type": "gemma"}, "not as gemma", UnsupportedCheckpointError),
        ({"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}, "4 query heads", DamagedCheckpointError),
        ({"num_key_value_heads": 4}, "do not fit", DamagedCheckpointError),
        ({"model_type": "qwen2"}, "lacks .*q_proj.bias", DamagedCheckpointError),
        ({"vocab_size": 500}, "config calls for", DamagedCheckpointError),
    ],
)
def test_a_wrong_config_is_refused(llama, tmp_path, changes, match, error):
    tensors, expected = llama
    edit_json(expected / "config.json", **changes)
    assert_refused(save_megatron(tmp_path / "in", tensors, num_attention_heads=4), match, error, config=expected)


def test_a_bias_that_the_config_would_ignore_is_refused(llama, tmp_path):
    source = save_megatron(tmp_path / "in", megatron_state(tiny_model("qwen2")))
    assert_refused(source, "linear_qkv.bias, but the config's do not", config=llama[1])


def test_other_formats_and_no_config(llama, tmp_path):
    source = save_megatron(tmp_path / "in", llama[0])
    assert_refused(source, "--config", OptionError)
    (source / "metadata.json").write_text(json.dumps({"sharded_backend": "zarr"}))
    assert_refused(source, "zarr format", UnsupportedCheckpointError)
    (tmp_path / "run/iter_0000005/mp_rank_00").mkdir(parents=True)
    assert_refused(tmp_path / "run/iter_0000005", "torch format", UnsupportedCheckpointError)
    (tmp_path / "run" / TRACKER).write_text("6")
    assert_refused(tmp_path / "run", "iter_0000006 is missing")
