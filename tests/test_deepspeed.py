import math
import shutil
import zipfile
from pathlib import Path

import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from optimum_ckpt import OptionError, UnsupportedCheckpointError, consolidate
from optimum_ckpt.backends import read_checkpoint
from optimum_ckpt.backends.gpu import zero
from optimum_ckpt.backends.hints import Hints
from optimum_ckpt.core.files import storages_of

from .support.lazy import lazy, to_torch
from .support.models import load, logits
from .support.outputs import assert_refused, assert_same_tensors, tensors_in, truncate

CASES = sorted(path.name.removesuffix(".tar.xz") for path in Path(__file__).parent.glob("cases/gpu/zero*.tar.xz"))
TRAINER = "gpu/zero3_trainer_llama_tied_w3"
OPTIMIZER = "bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt"
MODEL, MODEL_RANK = "mp_rank_00_model_states.pt", "zero_pp_rank_{}_mp_rank_00_model_states.pt"


@pytest.fixture
def variants(case):
    """See cases/make_deepspeed.py."""
    return case("gpu/deepspeed_variants")


def tag_of(variant):
    return variant / "checkpoint/global_step2"


def widened(tensors):
    return {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}


def edit(path, change):
    """For model files, which name none of DeepSpeed's classes."""
    state = torch.load(path, weights_only=False)
    change(state)
    torch.save(state, path)


@pytest.mark.parametrize("name", [name for name in CASES if "lora" not in name])
def test_model_case(case, tmp_path, name):
    folder = case(f"gpu/{name}")
    result = consolidate(folder / "checkpoint", tmp_path / "out", config=folder / "expected")
    assert (result.source_format, result.parallelism["stage"]) == ("deepspeed", int(name[4]))
    assert f"_w{result.parallelism['ranks']}" in name
    assert_same_tensors(widened(tensors_in(result.output)), tensors_in(folder / "expected"))
    if "resnet" in name:
        load(result.output, transformers.AutoModelForImageClassification)
    else:
        assert torch.equal(logits(load(result.output)), logits(load(folder / "expected", dtype=torch.float32)))


@pytest.mark.parametrize(("name", "alpha"), [("zero3_lora_llama_w2", 6), ("zero3_trainer_lora_nofrozen_w3", None)])
def test_adapter_case(case, tmp_path, name, alpha):
    folder = case(f"gpu/{name}")
    consolidate(folder / "checkpoint", tmp_path / "out", lora_alpha=alpha)
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors_in(folder / "expected"))
    adapted = peft.PeftModel.from_pretrained(load(folder / "base"), tmp_path / "out")
    assert adapted.peft_config["default"].lora_alpha == 6
    assert not torch.equal(logits(adapted), logits(load(folder / "base")))


@pytest.mark.parametrize(
    ("name", "ranks"),
    {
        "stage0": 2,
        "stage1_w1": 1,
        "stage2_w12": 12,
        "stage2_fp32": 3,
        "stage2_excluded": 2,
        "stage3_w1": 1,
        "stage3_w12": 12,
        "stage3_excluded": 2,
        "stage3_ulysses": 4,
        "stage3_hpz": 4,
    }.items(),
)
def test_variant(variants, tmp_path, name, ranks):
    result = consolidate(variants / name / "checkpoint", tmp_path / "out")
    assert result.parallelism == {"ranks": ranks, "stage": int(name[5])}
    assert_same_tensors(tensors_in(result.output), load_file(variants / name / "expected.safetensors"))
    assert any("exclude_frozen_parameters" in note for note in result.notes) == ("excluded" in name)


@pytest.mark.parametrize("name", ["stage2_w12", "stage3_w12"])
def test_moments_are_never_read(variants, name):
    tensors = read_checkpoint(variants / name / "checkpoint", Hints()).model.tensors.values()
    file = tag_of(variants / name) / OPTIMIZER.format(0)
    used = sum(storage.nbytes for storage in storages_of(tensors) if storage.file.path == file)
    stored = sum(entry.file_size for entry in zipfile.ZipFile(file).infolist() if "/data/" in entry.filename)
    assert 0 < used <= stored / 3


@pytest.mark.parametrize("inner", ["global_step2", f"global_step2/{MODEL_RANK.format(0)}"])
def test_inner_paths_find_the_trainers_files(case, tmp_path, inner):
    folder = case(TRAINER)
    result = consolidate(folder / "checkpoint" / inner, tmp_path / "out")
    assert_same_tensors(tensors_in(result.output), tensors_in(folder / "expected"))
    assert {"config.json", "tokenizer.json"} <= set(result.files)


def test_choice_of_tag(case):
    run = case("gpu/zero1_gpt2_tied_frozen_w2") / "checkpoint"
    assert [read_checkpoint(path, Hints()).step for path in (run, run / "global_step1")] == [2, 1]
    (run / "latest").write_text("global_step1\r\n", "utf-8-sig")
    assert read_checkpoint(run, Hints()).step == 1
    (run / "latest").write_text("global_step3")
    assert_refused(run, "global_step3, which is missing.*global_step1, global_step2")
    (run / "latest").write_text("../expected")
    assert_refused(run, "outside the checkpoint")
    (run / "latest").unlink()
    assert_refused(run, "no `latest`.*global_step1, global_step2", OptionError)
    shutil.rmtree(run / "global_step2")
    assert read_checkpoint(run, Hints()).step == 1


def test_masters_come_before_gathered_weights_for_as_long_as_they_exist(case, tmp_path):
    folder = case(TRAINER)
    load(folder / "expected", dtype=torch.bfloat16).save_pretrained(folder / "checkpoint")
    assert consolidate(folder / "checkpoint", tmp_path / "masters").dtype == "float32"
    shutil.rmtree(tag_of(folder))
    assert consolidate(folder / "checkpoint", tmp_path / "gathered").dtype == "bfloat16"


def test_model_file_alone_gives_the_rounded_weights(variants, tmp_path):
    tag, expected = tag_of(variants / "stage2_w12"), load_file(variants / "stage2_w12/expected.safetensors")
    rounded = {name: each if name in ("counts", "nothing") else each.bfloat16() for name, each in expected.items()}
    results = [consolidate(tag / MODEL, tmp_path / "named")]
    for file in tag.glob("*_optim_states.pt"):
        file.unlink()
    results.append(consolidate(tag, tmp_path / "alone"))
    for result in results:
        assert_same_tensors(tensors_in(result.output), rounded)
        assert any("not the fp32 masters" in note for note in result.notes)


@pytest.mark.parametrize("position", [0, 0.5, 1])
@pytest.mark.parametrize(
    ("name", "ranks", "pattern"),
    [
        ("stage2_w12", 12, OPTIMIZER),
        ("stage3_w12", 12, OPTIMIZER),
        ("stage3_w12", 12, MODEL_RANK),
        ("stage3_excluded", 2, MODEL_RANK),
        ("stage3_w1", 1, OPTIMIZER),
    ],
)
def test_lost_or_short_rank_is_refused(variants, name, ranks, pattern, position):
    rank = int(position * (ranks - 1))
    file = tag_of(variants / name) / pattern.format(rank)
    truncate(file)
    assert_refused(variants / name / "checkpoint", f"{file.name} is cut short")
    file.unlink()
    assert_refused(variants / name / "checkpoint", f"lacks rank {rank} of {ranks}: .*{file.name.removeprefix('bf16_')}")


def test_lost_or_short_model_file_is_refused(variants):
    tag = tag_of(variants / "stage2_w12")
    truncate(tag / MODEL)
    assert_refused(tag, f"{MODEL} is cut short")
    (tag / MODEL).unlink()
    assert_refused(tag, f"lacks .*{MODEL}")


@pytest.mark.parametrize(
    ("name", "source", "target", "match"),
    [
        ("stage3_w12", f"stage3_hpz/{OPTIMIZER.format(3)}", OPTIMIZER.format(3), "rank_3.* another save"),
        ("stage3_w12", f"stage3_hpz/{MODEL_RANK.format(3)}", MODEL_RANK.format(3), "rank_3.* of frozen.weight"),
        ("stage2_excluded", f"stage2_w12/{MODEL}", MODEL, "do not fit the parameters"),
        ("stage2_fp32", f"stage2_w12/{OPTIMIZER.format(1)}", OPTIMIZER.format(1), "mixes two saves"),
    ],
)
def test_files_of_another_save_are_refused(variants, name, source, target, match):
    other, file = source.split("/")
    shutil.copy(tag_of(variants / other) / file, tag_of(variants / name) / target)
    assert_refused(variants / name / "checkpoint", match)


def test_leftovers_of_a_larger_run_are_ignored(variants, tmp_path):
    shutil.copytree(tag_of(variants / "stage3_hpz"), tag_of(variants / "stage3_w12"), dirs_exist_ok=True)
    result = consolidate(variants / "stage3_w12/checkpoint", tmp_path / "out")
    assert_same_tensors(tensors_in(result.output), load_file(variants / "stage3_hpz/expected.safetensors"))
    assert any(OPTIMIZER.format(4) in note for note in result.notes)


def test_parameter_without_values_is_refused(variants):
    """Older versions save nothing for one that requires a gradient and is not in the optimizer."""
    tag = tag_of(variants / "stage3_w1")
    edit(tag / MODEL_RANK.format(0), lambda state: state["frozen_param_shapes"].pop("frozen.bias"))
    assert_refused(tag, "has the values of frozen.bias")


def test_extra_state_is_left_out(variants, tmp_path):
    tag = tag_of(variants / "stage0")
    edit(tag / MODEL, lambda state: state["module"].update({"first._extra_state": {"recipe": 1}}))
    assert "Left out first._extra_state: not tensors." in consolidate(tag, tmp_path / "out").notes


@pytest.mark.parametrize(
    ("name", "match"),
    [
        ("experts", "DeepSpeed MoE"),
        ("pipeline", "pipeline parallelism"),
        ("tensor_parallel", "tensor parallelism"),
        ("universal", "universal checkpoint"),
    ],
)
def test_other_kinds_are_refused_by_name(variants, name, match):
    assert_refused(variants / name / "checkpoint", match, UnsupportedCheckpointError)


@pytest.mark.parametrize(("name", "lost"), [("tensor_parallel", "*mp_rank_01*"), ("pipeline", "layer_*")])
def test_part_of_a_parallel_model_is_refused(variants, name, lost):
    for file in (variants / name).rglob(lost):
        file.unlink()
    assert_refused(variants / name / "checkpoint", "uses (tensor|pipeline) parallelism", UnsupportedCheckpointError)


def test_expert_partitions_and_offload_files_are_refused(variants):
    tag = tag_of(variants / "stage3_w1")
    edit(tag / MODEL_RANK.format(0), lambda state: state.update(ds_autoep_layers=[{"ep_size": 2}]))
    assert_refused(tag, "expert partitions", UnsupportedCheckpointError)
    (tag / "offloaded_tensors").mkdir()
    assert_refused(tag, "NVMe", UnsupportedCheckpointError)


@st.composite
def groups(draw):
    shapes = draw(st.lists(st.lists(st.integers(0, 6), max_size=3), min_size=1, max_size=5))
    return {
        f"p{number}": torch.arange(math.prod(shape)).reshape(shape) + 1000 * number
        for number, shape in enumerate(shapes)
    }


def padded(tensor, multiple):
    return torch.nn.functional.pad(tensor.flatten(), (0, -tensor.numel() % multiple), value=-1)


def assert_restored(parameters, group):
    assert_same_tensors({name: to_torch(tensor) for name, tensor in parameters.items()}, group)
    for name, tensor in parameters.items():
        if tensor.size and tensor.shape:  # a quantizer reads boxes that are not runs of the flat order
            half = tensor.shape[-1] // 2
            last_columns = tensor.narrow(len(tensor.shape) - 1, half, tensor.shape[-1] - half)
            assert torch.equal(to_torch(last_columns), group[name][..., half:])


@given(groups(), st.integers(1, 13), st.sampled_from([1, 8]), st.booleans())
def test_any_group_is_restored_from_stages_1_and_2(group, ranks, alignment, is_end_saved):
    flat = torch.cat([padded(tensor, alignment) for tensor in group.values()])
    whole = padded(flat, 2 * ranks)
    partitions = (whole if is_end_saved else flat).tensor_split([len(whole) // ranks * n for n in range(1, ranks)])
    shapes = {name: tuple(tensor.shape) for name, tensor in group.items()}
    gaps = [-tensor.numel() % alignment for tensor in group.values()]
    assert_restored(zero.from_cut_group(shapes, [lazy(part) for part in partitions], gaps), group)


@given(groups(), st.integers(1, 13))
def test_any_group_is_restored_from_stage_3(group, ranks):
    rows = torch.cat(
        [padded(tensor, ranks).view(ranks, math.ceil(tensor.numel() / ranks)) for tensor in group.values()], 1
    )
    shapes = {name: tuple(tensor.shape) for name, tensor in group.items()}
    assert_restored(zero.from_cut_parameters(shapes, [lazy(row) for row in rows]), group)
