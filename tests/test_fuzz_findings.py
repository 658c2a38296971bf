"""Input that once crashed a reader, hung it, filled the memory or slipped past a check. See tests/fuzz."""

import json
import pickle
import struct

import pytest
import safetensors.torch
import torch

from optimum_ckpt import CheckpointError, DamagedCheckpointError, consolidate, export, inspect_checkpoint, verify
from optimum_ckpt.backends.gpu import dtensor_assembly
from optimum_ckpt.formats.inert_pickle import unpickle

from .fuzz.damage import DEEP_TUPLE, DOUBLED_TUPLE
from .support.models import save_tiny

WEIGHTS = {"a.weight": torch.ones(2, 2)}


def assert_refused(source, message, call=consolidate):
    with pytest.raises(CheckpointError, match=message) as caught:
        call(source, source.parent / "output", dry_run=True)
    assert len(str(caught.value)) < 5000


def doubled(kind, times=60):
    value = kind()
    for _ in range(times):
        value = {0: value, 1: value} if kind is dict else kind([value, value])
    return value


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def step(tmp_path):
    save_tiny(tmp_path / "checkpoint-2", num_hidden_layers=1)
    return tmp_path / "checkpoint-2"


def interlinked(count=14):
    lists = [[] for _ in range(count)]
    for each in lists:
        each += lists
    return lists


@pytest.mark.parametrize(
    "value",
    [doubled(list), doubled(dict), doubled(tuple, 30), interlinked(), ["x" * 100_000] * 10_000],
    ids=["lists", "dicts", "tuples", "cycles", "text"],
)
def test_a_small_pickle_cannot_stand_for_a_vast_value(value):
    with pytest.raises(ValueError, match="repeats its values"):
        unpickle(pickle.dumps(value))


def test_ordinary_sharing_is_kept():
    names = [f"layers.{number}.weight" for number in range(1000)]
    root, _ = unpickle(pickle.dumps([names] * 100))
    assert root == [names] * 100
    assert root[0] is root[-1]


def test_a_key_cannot_be_slow_to_hash():
    key = ((((0,) * 16,) * 16,) * 16,) * 16
    with pytest.raises(ValueError, match="a key is too long"):
        unpickle(pickle.dumps({key: 0}))


@pytest.mark.parametrize("key", [DEEP_TUPLE, DOUBLED_TUPLE], ids=["deep", "doubled"])
def test_a_legacy_storage_key_is_safe_to_hash(tmp_path, key):
    torch.save(WEIGHTS, path := tmp_path / "last.pt", _use_new_zipfile_serialization=False)
    device = b"X\x03\x00\x00\x00cpu"  # follows the key
    path.write_bytes(path.read_bytes().replace(device, pickle.POP + key + device))
    assert_refused(path, "nested too deeply")


def test_dcp_does_not_print_a_vast_descriptor(case):
    folder = case("gpu/dcp_fsdp1_llama_w2_torch24") / "checkpoint"
    path = next(folder.rglob(".metadata"))
    metadata = pickle.loads(path.read_bytes())
    next(iter(metadata.storage_data.values())).transform_descriptors = doubled(list)
    path.write_bytes(pickle.dumps(metadata))
    assert_refused(path.parent, "is malformed")


def test_dcp_entries_cannot_multiply_one_list_of_chunks(case):
    folder = case("gpu/dcp_fsdp1_llama_w2_torch24") / "checkpoint"
    path = next(folder.rglob(".metadata"))
    metadata = pickle.loads(path.read_bytes())
    entry = next(each for each in metadata.state_dict_metadata.values() if hasattr(each, "chunks"))
    entry.chunks *= 1000
    metadata.state_dict_metadata |= {f"model.{number}.weight": entry for number in range(1000)}
    path.write_bytes(pickle.dumps(metadata))
    assert_refused(path.parent, "more chunks than")


def test_the_pieces_of_a_rank_are_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(dtensor_assembly, "MAX_RANK_TILES", 3)
    torch.save({f"{n}.weight": torch.ones(2) for n in range(4)}, path := tmp_path / "model_world_size_1_rank_0.pt")
    assert_refused(path, "more than 3 pieces")


@pytest.mark.parametrize("file", ["last.pt", "pytorch_model.bin"])
@pytest.mark.parametrize(
    "name",
    ["a_" * 100_000, "module." * 30_000, "a.\ud800", "a.\x1b[2J"],
    ids=["long", "wrapped", "surrogate", "escape"],
)
def test_a_tensor_has_a_plain_name(tmp_path, file, name):
    torch.save({f"{name}.weight": torch.ones(2)}, tmp_path / file)
    assert_refused(tmp_path, "1,024 characters")


def test_a_long_key_of_a_plain_value_is_passed_over(tmp_path):
    torch.save({"model": WEIGHTS, "cache": {"a_" * 100_000: {"hits": 1}}}, tmp_path / "last.pt")
    assert consolidate(tmp_path / "last.pt", tmp_path / "output").tensors == 1


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("architectures", "LlamaForCausalLM"),
        ("hidden_size", "32"),
        ("intermediate_size", -1),
        ("vocab_size", 10**400),
        ("num_hidden_layers", "2"),
        ("num_attention_heads", [4]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_setting_of_the_wrong_type_does_not_switch_the_checks_off(step, key, value):
    edit_json(step / "config.json", **{key: value})
    assert_refused(step, f"config's {key} is")
    assert not inspect_checkpoint(step).complete


def test_megatron_does_not_multiply_text(case):
    root = case("gpu/megatron_llama_tp2")
    config = next(root.rglob("config.json"))
    edit_json(config, head_dim="8")
    with pytest.raises(DamagedCheckpointError, match="config's head_dim is"):
        consolidate(root / "checkpoint", root / "output", config=config, dry_run=True)


def test_a_config_too_deep_to_write_is_refused(step):
    edit_json(step / "config.json", extra=json.loads("[" * 600 + "]" * 600))
    assert_refused(step, "nested more than 64")


def test_a_metric_too_large_for_a_float(step):
    (step / "trainer_state.json").write_text(json.dumps({"log_history": [{"step": 2, "loss": 10**400}]}))
    assert_refused(step, "trainer_state.json is malformed", export)


def test_a_message_is_short_whatever_it_quotes(tmp_path):
    header = json.dumps({"a": {"dtype": "x" * 100_000, "shape": [], "data_offsets": [0, 0]}}).encode()
    (tmp_path / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    assert_refused(tmp_path, "unsupported dtype")


def test_an_empty_tensor_cannot_claim_endless_experts(tmp_path):
    stack = {"model.layers.0.mlp.experts.down_proj": torch.empty(1 << 50, 1, 0)}
    safetensors.torch.save_file(stack, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_moe"}))
    assert_refused(tmp_path, "cannot have")


def test_a_long_best_checkpoint_is_not_searched(step):
    (step / "trainer_state.json").write_text(json.dumps({"best_model_checkpoint": "_step=1_" * 100_000}))
    assert [row.best for row in inspect_checkpoint(step.parent).steps] == [False]


@pytest.mark.parametrize("name", ["a\0b", "\ud800"], ids=["null", "surrogate"])
def test_a_manifest_names_possible_files(step, tmp_path, name):
    export(step, release := tmp_path / "release")
    edit_json(release / "manifest.json", files={name: {"bytes": 1, "sha256": ""}})
    with pytest.raises(DamagedCheckpointError, match="not plain text"):
        verify(release)


def test_pieces_cannot_cut_every_axis(tmp_path):
    places = {"DCP_SHARDING_INFO": json.dumps({"a.weight": {"saved_offsets": [1] * 12}})}
    path = tmp_path / "shard-00001-model-00001-of-00001.safetensors"
    safetensors.torch.save_file({"a.weight": torch.ones([1] * 12)}, path, places)
    assert_refused(path, "more than 5 axes")
