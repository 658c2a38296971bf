import json
import os
import shutil
import zipfile
from pathlib import Path

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from optimum_ckpt import DamagedCheckpointError, UnsupportedCheckpointError, consolidate

from .support.models import load, logits, tiny_model
from .support.neuron import save_neuron, shard
from .support.outputs import assert_refused, assert_same_tensors, edit_json, read_config, tensors_in, truncate

CASES = sorted(path.name.removesuffix(".tar.xz") for path in Path(__file__).parent.glob("cases/neuron/*.tar.xz"))
RANK = "shards/model/dp_rank_00_tp_rank_{:02}_pp_rank_{:02}.pt"


def remove(folder, *patterns):
    paths = [path for pattern in patterns for path in folder.glob(pattern)]
    assert paths
    for path in paths:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.parametrize("format", ["safetensors", "pytorch"])
@pytest.mark.parametrize("name", [name for name in CASES if "lora" not in name])
def test_model_case(case, tmp_path, name, format):
    folder = case(f"neuron/{name}")
    consolidate(folder / "checkpoint", tmp_path / "out", format=format)
    got, expected = tensors_in(tmp_path / "out"), tensors_in(folder / "expected")
    if name.startswith("legacy"):  # it can store float32 for a bfloat16 model
        expected = {key: tensor.to(got[key].dtype) for key, tensor in expected.items()}
    assert_same_tensors(got, expected)

    model = load(tmp_path / "out")
    assert model.dtype == got[next(key for key in got if "embed" in key)].dtype
    assert model.config.use_cache
    assert not {"layerdrop", "_attn_implementation_autoset"} & read_config(tmp_path / "out").keys()
    assert torch.equal(logits(model), logits(load(folder / "expected", dtype=model.dtype)))


@pytest.mark.parametrize("format", ["safetensors", "pytorch"])
@pytest.mark.parametrize("name", [name for name in CASES if "lora" in name])
def test_adapter_case(case, tmp_path, name, format):
    folder, inner = case(f"neuron/{name}"), "math" if "named" in name else ""
    result = consolidate(folder / "checkpoint", tmp_path / "out", format=format)
    assert result.adapters == [inner or "default"]
    assert_same_tensors(tensors_in(tmp_path / "out" / inner), tensors_in(folder / "expected" / inner))
    ours, expected = (
        logits(peft.PeftModel.from_pretrained(load(folder / "base"), place / inner))
        for place in (tmp_path / "out", folder / "expected")
    )
    assert torch.equal(ours, expected)
    assert not torch.equal(ours, logits(load(folder / "base")))
    assert any("Replicas differ" in note for note in result.notes) == ("trained" in name)


@pytest.mark.parametrize(("name", "tp", "copies"), [("llama-tp2-plain", 2, 1), ("llama-tp8-gqa-unfused", 8, 4)])
def test_our_sharder_writes_what_the_trainer_wrote(case, name, tp, copies):
    folder = case(f"neuron/{name}")
    ranks, _ = shard(tensors_in(folder / "expected"), read_config(folder / "expected"), tp, copies)
    for number, rank in enumerate(ranks):
        assert_same_tensors(rank, torch.load(folder / "checkpoint" / RANK.format(number, 0)))


@settings(max_examples=12)
@given(
    st.sampled_from([(2, 1, 2), (2, 4, 8), (3, 4, 12), (4, 2, 4), (4, 2, 8), (1, 16, 16)]),
    st.integers(1, 2),
    st.booleans(),
)
def test_any_head_layout_comes_back(tmp_path_factory, layout, per_copy, xser):
    kv_heads, copies, tp = layout
    heads = kv_heads * copies * per_copy
    model = tiny_model(
        num_attention_heads=heads, num_key_value_heads=kv_heads, hidden_size=96, head_dim=4, num_hidden_layers=1
    )
    folder = save_neuron(
        tmp_path_factory.mktemp("shards"), model.state_dict(), model.config.to_diff_dict(), tp, copies, xser
    )
    assert_same_tensors(tensors_in(consolidate(folder).output), model.state_dict())


@pytest.mark.parametrize("inner", ["", "shards"])
def test_output_is_in_place_by_default(case, inner):
    folder = case("neuron/granite-tp2-fused-mha")
    original = (folder / "checkpoint/config.json").read_bytes()
    for _ in range(2):
        consolidate(folder / "checkpoint" / inner, overwrite=True)
    assert load(folder / "checkpoint" / inner).config.model_type == "granite"
    assert (folder / "checkpoint" / ("config.json" if inner else "config.original.json")).read_bytes() == original
    assert len(list(folder.rglob("config.original*"))) == (0 if inner else 1)


def test_adapters_side_by_side(case):
    named, default = case("neuron/lora-llama-tp2-pp2-named"), case("neuron/lora-llama-tp2")
    (named / "checkpoint/adapter_math").rename(default / "checkpoint/adapter_math")
    for folder in (named, default):
        (folder / "checkpoint/training_args.bin").unlink()
    consolidate(default / "checkpoint")
    assert_same_tensors(tensors_in(default / "checkpoint"), tensors_in(default / "expected"))
    assert_same_tensors(tensors_in(default / "checkpoint/math"), tensors_in(named / "expected/math"))


@pytest.mark.parametrize("inner", ["adapter_default", "adapter_default/adapter_shards"])
def test_an_adapters_own_folder_is_accepted(case, tmp_path, inner):
    folder = case("neuron/lora-llama-tp2")
    consolidate(folder / "checkpoint" / inner, tmp_path / "out")
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors_in(folder / "expected"))


def test_older_layout_with_pipeline_stages(case, tmp_path):
    """Its metadata lists the whole model, each rank file holds one stage, and there is no config."""
    folder = case("neuron/legacy-llama-tp4-gqa-fused")
    checkpoint = folder / "checkpoint"
    for tp in range(4):
        state = torch.load(checkpoint / RANK.format(tp, 0))
        first = {name: state.pop(name) for name in list(state) if "embed" in name or "layers.0." in name}
        torch.save(first, checkpoint / RANK.format(tp, 0))
        torch.save(state, checkpoint / RANK.format(tp, 1))
    shutil.copy(checkpoint / "shards/mp_metadata_pp_rank_0.pt", checkpoint / "shards/mp_metadata_pp_rank_1.pt")
    remove(checkpoint, "config.json", "training_args.bin")

    assert "--config" in " ".join(consolidate(checkpoint, tmp_path / "bare").notes)
    consolidate(checkpoint, tmp_path / "out", config=folder / "expected", dtype="bf16")
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors_in(folder / "expected"))
    load(tmp_path / "out")
    remove(checkpoint, "shards/**/*pp_rank_*1.pt")
    assert_refused(checkpoint, "pipeline stage missing")


def test_biases_that_were_never_built_leave_the_config(case):
    checkpoint = case("neuron/llama-tp2-plain") / "checkpoint"
    edit_json(checkpoint / "config.json", attention_bias=True, mlp_bias=True)
    assert "attention_bias True -> False" in " ".join(consolidate(checkpoint).notes)
    load(checkpoint)


def test_kv_copies_that_differ_are_reported_and_the_first_is_used(case):
    folder, name = case("neuron/llama-tp8-gqa-unfused"), "model.layers.1.self_attn.qkv_proj.weight_k"
    state = torch.load(folder / "checkpoint" / RANK.format(7, 0))
    torch.save(state | {name: state[name] + 1}, folder / "checkpoint" / RANK.format(7, 0))
    result = consolidate(folder / "checkpoint")
    assert "Replicas differ between ranks for model.layers.1.self_attn.k_proj.weight;" in " ".join(result.notes)
    assert_same_tensors(tensors_in(result.output), tensors_in(folder / "expected"))


@pytest.mark.parametrize("position", [0, -1])
@pytest.mark.parametrize("name", CASES)
def test_missing_rank(case, name, position):
    checkpoint = case(f"neuron/{name}") / "checkpoint"
    lost = sorted(checkpoint.rglob("model/dp_rank_*_pp_rank_00.pt"))[position].name
    remove(checkpoint, f"**/{lost}*")
    assert_refused(checkpoint, lost)


@pytest.mark.parametrize("name", [name for name in CASES if "legacy" in name])
def test_missing_last_rank_where_nothing_records_the_count(case, name):
    checkpoint = case(f"neuron/{name}") / "checkpoint"
    remove(checkpoint, f"**/{sorted(checkpoint.rglob('model/dp_rank_*_00.pt'))[-1].name}*", "training_args.bin")
    assert_refused(checkpoint, "(?i)rank", (DamagedCheckpointError, UnsupportedCheckpointError))


@pytest.mark.parametrize("records", [True, False])
@pytest.mark.parametrize("stage", [0, 1])
@pytest.mark.parametrize("name", ["llama-tp2-pp2-xser-tied", "lora-llama-tp2-pp2-named"])
def test_missing_stage(case, name, stage, records):
    checkpoint = case(f"neuron/{name}") / "checkpoint"
    remove(checkpoint, f"**/*pp_rank_0{stage}.pt*", f"**/mp_metadata_pp_rank_{stage}.json")
    if not records:
        remove(checkpoint, "*config.json", "training_args.bin")
    assert_refused(checkpoint, "pipeline stage")


def test_missing_tensor_file(case):
    checkpoint = case("neuron/llama-tp2-dp2-xser-zero1") / "checkpoint"
    remove(checkpoint, f"{RANK.format(1, 0)}.tensors/tensor_3.pt")
    assert_refused(checkpoint, "tensor_3.pt is missing")


def test_missing_tensor(case):
    checkpoint = case("neuron/llama-tp2-plain") / "checkpoint"
    state = torch.load(checkpoint / RANK.format(1, 0))
    del state["model.norm.weight"]
    torch.save(state, checkpoint / RANK.format(1, 0))
    assert_refused(checkpoint, "tp_rank_01_pp_rank_00.pt lacks model.norm.weight")


@pytest.mark.parametrize("name", ["llama-tp2-plain", "legacy-lora-llama-tp2", "lora-llama-tp2"])
def test_missing_done_marker(case, name):
    checkpoint = case(f"neuron/{name}") / "checkpoint"
    remove(checkpoint, "**/done")
    assert_refused(checkpoint, "`done` marker")


@pytest.mark.parametrize("by", [1, 700, 10**9])
@pytest.mark.parametrize(
    ("name", "file"),
    [("llama-tp2-plain", RANK.format(1, 0)), ("granite-tp2-fused-mha", f"{RANK.format(1, 0)}.tensors/tensor_2.pt")],
)
def test_short_file(case, name, file, by):
    checkpoint = case(f"neuron/{name}") / "checkpoint"
    truncate(checkpoint / file, by)
    assert_refused(checkpoint, f"{Path(file).name} is cut short")


@pytest.mark.parametrize("file", [RANK.format(0, 0), "shards/mp_metadata_pp_rank_0.pt"])
@pytest.mark.parametrize("nested", [True, False])
def test_a_pickle_that_names_os_system_is_refused_and_not_run(case, tmp_path, file, nested):
    class Payload:
        def __reduce__(self):
            return os.system, (f"touch {tmp_path / 'ran'}",)

    checkpoint = case("neuron/legacy-gptneox-tp2-bias") / "checkpoint"
    torch.save({"weight": Payload()} if nested else Payload(), checkpoint / file)
    assert_refused(checkpoint, r"posix\.system|mp_metadata_pp_rank_0\.pt is malformed")
    assert not (tmp_path / "ran").exists()


def test_an_endless_name_is_refused(case):
    checkpoint = case("neuron/llama-tp2-plain") / "checkpoint"
    torch.save({"a." * 200_000: torch.zeros(1)}, checkpoint / RANK.format(0, 0))
    assert_refused(checkpoint, "at most 1,024 characters")


def test_a_corrupt_pickle_fails_its_checksum(case):
    path = case("neuron/llama-tp2-plain") / "checkpoint" / RANK.format(0, 0)
    assert zipfile.is_zipfile(path)
    path.write_bytes(path.read_bytes().replace(b"layers.1.mlp", b"layers.2.mlp", 1))
    assert_refused(path.parents[2], "fails its CRC")


def test_a_shape_that_contradicts_the_config(case):
    checkpoint = case("neuron/llama-tp2-plain") / "checkpoint"
    edit_json(checkpoint / "config.json", intermediate_size=100)
    assert_refused(checkpoint, r"gate_proj.weight has shape \[96, 64\], but the config calls for \[100, 64\]")


def test_layouts_without_a_sample_are_refused_by_name(case):
    checkpoint = case("neuron/llama-tp2-plain") / "checkpoint"
    metadata = checkpoint / "shards/mp_metadata_pp_rank_0.json"
    metadata.write_text(json.dumps(json.loads(metadata.read_text())).replace("FusedLinearsSpec", "NovelSpec"))
    assert_refused(checkpoint, "NovelSpec", UnsupportedCheckpointError)
    (checkpoint / "shards/model/dp_rank_00_ep_rank_01_tp_rank_00_pp_rank_00.pt").touch()
    assert_refused(checkpoint, "expert parallelism", UnsupportedCheckpointError)
    (checkpoint / "shards").rename(checkpoint / "tensor_parallel_shards")
    assert_refused(checkpoint, "tensor_parallel_shards", UnsupportedCheckpointError)
