import copy
import json
import pickle
import shutil
from contextlib import suppress

import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.checkpoint._extension import StreamTransformExtension
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from optimum_ckpt import CheckpointError, CheckpointNotFoundError, OptionError, UnsupportedCheckpointError, consolidate
from optimum_ckpt.backends import read_checkpoint
from optimum_ckpt.backends.hints import Hints

from .support.dcp import spread, with_adam_state
from .support.dtensor import fully_sharded, run_ranks
from .support.models import load, logits, tiny_model
from .support.outputs import assert_refused, assert_same_tensors, tensors_in, truncate

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

WORLD = 12  # 32 rows leave the last rank none
SHARD = "shard-{:05}-model-00001-of-00001.safetensors"


def save_all(folder, model):
    def save(name, state, **options):
        writer = options.pop("writer", None) or dcp.FileSystemWriter(folder / name, sync_files=False, **options)
        dcp.save(state, storage_writer=writer, use_collectives=not name.startswith("per-rank"))

    def save_safetensors(name, state, **options):
        save(name, state, writer=dcp.HuggingFaceStorageWriter(str(folder / name), save_distributed=True, **options))

    line, grid = init_device_mesh("cpu", (WORLD,)), init_device_mesh("cpu", (6, 2), mesh_dim_names=("dp", "tp"))
    state = model.state_dict()
    training = with_adam_state(fully_sharded(copy.deepcopy(model), line))
    rows = training["model"]
    save("nested", {"app": training | {"step": 7, "rng": torch.get_rng_state()}}, thread_count=2)
    save("trainer/pytorch_model_fsdp_0", {"model": rows})
    save("per-rank", {"model": rows})
    save("replicated", spread(state, grid, Replicate(), Shard(0)) | {"step": torch.tensor(7)})
    save("per-rank-replicated", {"model": spread(state, grid, Replicate(), Shard(0))})
    save("per-rank-diverged", {"norm.weight": torch.full((4,), float(dist.get_rank() == 5))})
    save_safetensors("safetensors", rows)
    save_safetensors("safetensors-grid", spread(state, grid, Shard(0), Shard(1)))
    parts = {name: 1 + ("mlp" in name) for name in rows}
    save_safetensors("safetensors-parts", rows, fqn_to_index_mapping=parts, enable_consolidation=True)

    split = copy.deepcopy(model)
    styles = {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    for layer in split.model.layers:
        parallelize_module(layer, grid["tp"], styles, src_data_rank=None)
    save("fsdp-tp", fully_sharded(split, grid["dp"]).state_dict())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("dcp"), tiny_model("qwen2", num_hidden_layers=1)
    model.save_pretrained(folder / "expected")
    torch.optim.AdamW([torch.zeros(1)])  # imports what every rank would otherwise import for itself
    run_ranks(WORLD, save_all, folder, model)
    (folder / "trainer/trainer_state.json").write_text(json.dumps({"global_step": 40}))
    return folder


@pytest.fixture
def copy_of(saved, tmp_path):
    return lambda name: shutil.copytree(saved / name, tmp_path / name)


def save_here(folder, state, **options):
    dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, sync_files=False, **options))
    return folder


def assert_gives(source, expected, output, **options):
    result = consolidate(source, output, config=expected, **options)
    assert_same_tensors(tensors_in(output), tensors_in(expected))
    assert torch.equal(logits(load(output)), logits(load(expected)))
    return result


@pytest.mark.parametrize(
    "name",
    [
        *("nested", "fsdp-tp", "replicated", "per-rank", "per-rank-replicated", "nested/.metadata"),
        *("trainer", "trainer/pytorch_model_fsdp_0"),
        *("safetensors", "safetensors-grid", "safetensors-parts", "safetensors-parts/sharded"),
    ],
)
def test_layouts(saved, tmp_path, name):
    result = assert_gives(saved / name, saved / "expected", tmp_path / "out")
    assert result.source_format == ("dcp-safetensors" if "safetensors" in name else "dcp")
    assert result.parallelism == {"ranks": WORLD}
    assert not any("Replicas" in note for note in result.notes)


def test_the_fixture_has_empty_chunks(saved):
    chunks = dcp.FileSystemReader(saved / "trainer/pytorch_model_fsdp_0").read_metadata().state_dict_metadata
    assert any(0 in chunk.sizes for entry in chunks.values() for chunk in entry.chunks)


def test_fsdp1_of_torch_2_4(case, tmp_path):
    folder = case("gpu/dcp_fsdp1_llama_w2_torch24")
    assert_gives(folder / "checkpoint", folder / "expected", tmp_path / "out")


def test_steps_folders_and_notes(saved):
    nested = read_checkpoint(saved / "nested", Hints())
    assert nested.step == 7
    assert nested.model.notes == ("Left out app.optim, app.rng; the weights are those under app.model.",)
    trainer = read_checkpoint(saved / "trainer/pytorch_model_fsdp_0", Hints())
    assert (trainer.step, trainer.folder, trainer.model.notes) == (40, saved / "trainer", ())


def test_in_place_with_the_outer_config(saved, copy_of):
    folder = copy_of("trainer")
    shutil.copy(saved / "expected/config.json", folder)
    consolidate(folder)
    assert torch.equal(logits(load(folder)), logits(load(saved / "expected")))


def test_optimizer_entries_are_never_read(saved, copy_of, tmp_path):
    folder = copy_of("nested")
    for index, item in dcp.FileSystemReader(folder).read_metadata().storage_data.items():
        if index.fqn.startswith("app.optim."):
            with (folder / item.relative_path).open("r+b") as file:
                file.seek(item.offset)
                file.write(bytes(item.length))
    assert_gives(folder, saved / "expected", tmp_path / "out")


def test_diverged_replicas_are_reported(saved, tmp_path):
    result = consolidate(saved / "per-rank-diverged", tmp_path / "out")
    assert any("Replicas differ" in note and "norm.weight" in note for note in result.notes)
    assert not tensors_in(tmp_path / "out")["norm.weight"].any()


def test_views_scalars_and_empty_tensors(tmp_path):
    table = torch.randn(6, 10)
    state = {"a.t": table.t(), "a.rows": table[2:4], "a.count": torch.tensor(3), "a.none": torch.zeros(0, 4)}
    state["a.fp8"] = table.to(torch.float8_e4m3fn)
    consolidate(save_here(tmp_path / "in", {"model": state}), tmp_path / "out")
    assert_same_tensors(tensors_in(tmp_path / "out"), state)


def test_ema_weights_need_a_choice(tmp_path):
    sets = {name: tiny_model(seed=seed).state_dict() for seed, name in enumerate(("model", "ema"))}
    source = save_here(tmp_path / "in", {"app": sets})
    assert_refused(source, r"app\.model, app\.ema.*--weights", OptionError)
    assert "Left out app.model" in consolidate(source, tmp_path / "out", weights="ema").notes[0]
    assert_same_tensors(tensors_in(tmp_path / "out"), sets["ema"])


def test_lightning_fsdp_folder(tmp_path):
    state = tiny_model().state_dict()
    source = save_here(tmp_path / "last.ckpt", {"model": {f"net.{name}": tensor for name, tensor in state.items()}})
    torch.save({"pytorch-lightning_version": "2.6.6", "global_step": 9}, source / "meta.pt")
    consolidate(source, tmp_path / "out")
    assert_same_tensors(tensors_in(tmp_path / "out"), state)
    assert read_checkpoint(source, Hints()).step == 9


def test_lora_gives_an_adapter(tmp_path):
    model = peft.get_peft_model(tiny_model(), peft.LoraConfig(r=3, lora_alpha=6, init_lora_weights=False))
    save_here(tmp_path / "in/pytorch_model_fsdp_0", {"model": peft.get_peft_model_state_dict(model)})
    consolidate(tmp_path / "in", tmp_path / "out", lora_alpha=6)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(tiny_model(), tmp_path / "out")), logits(model))


@pytest.mark.parametrize("rank", [0, 5, WORLD - 1])
@pytest.mark.parametrize("name", ["nested", "fsdp-tp", "per-rank"])
def test_missing_rank(copy_of, name, rank):
    folder = copy_of(name)
    for file in [*folder.glob(f"__{rank}_*"), *folder.glob(f"__{rank}.*")]:
        file.unlink()
    assert_refused(folder, rf"__{rank}(_0\.distcp|\.metadata)")


@pytest.mark.parametrize("has_config", [True, False])
@pytest.mark.parametrize("ranks", [[0], [5], [WORLD - 2, WORLD - 1]])
def test_missing_safetensors_ranks(saved, copy_of, ranks, has_config):
    folder = copy_of("safetensors")
    for rank in ranks:
        (folder / SHARD.format(rank + 1)).unlink()
    assert_refused(
        folder, rf"{SHARD.format(ranks[0] + 1)} \(rank {ranks[0]}\)", config=saved / "expected" if has_config else None
    )


def test_a_last_safetensors_rank_that_only_the_config_misses(saved, copy_of, tmp_path):
    folder = copy_of("safetensors")
    (folder / SHARD.format(WORLD)).unlink()
    assert_refused(folder, SHARD.format(WORLD), config=saved / "expected")
    assert any("only --config can show" in note for note in consolidate(folder, tmp_path / "out").notes)


@pytest.mark.parametrize("pattern", ["shard-00004-model-00002-*", "shard-*-model-00002-*"])
def test_missing_safetensors_part(copy_of, pattern):
    folder = copy_of("safetensors-parts")
    lost = sorted((folder / "sharded").glob(pattern))
    for file in lost:
        file.unlink()
    assert_refused(folder, lost[0].name)


@pytest.mark.parametrize(
    ("name", "file", "problem"),
    [
        ("nested", "__11_1.distcp", "is cut short"),
        ("per-rank", "__0_0.distcp", "is cut short"),
        ("safetensors", SHARD.format(6), "is cut short"),
        ("nested", ".metadata", "is malformed"),
        ("per-rank", "__3.metadata", "is malformed"),
    ],
)
def test_short_file(copy_of, name, file, problem):
    folder = copy_of(name)
    truncate(folder / file, 1)
    assert_refused(folder, f"{file} {problem}")


def test_lost_hidden_metadata(copy_of):
    folder = copy_of("trainer")
    (folder / "pytorch_model_fsdp_0/.metadata").unlink()
    assert_refused(folder, "has no .metadata file")


def test_a_file_of_another_save(saved, copy_of):
    folder = copy_of("fsdp-tp")
    shutil.copy(saved / "per-rank-replicated/__3_0.distcp", folder)
    assert_refused(folder, "__3_0.distcp does not hold")


def test_corrupt_metadata_is_refused_or_harmless_to_the_values(copy_of):
    folder = copy_of("trainer") / "pytorch_model_fsdp_0"
    original = (folder / ".metadata").read_bytes()
    values = {tensor.read().tobytes() for tensor in read_checkpoint(folder, Hints()).model.tensors.values()}

    @given(st.integers(0, len(original) - 1), st.binary(min_size=1, max_size=1))
    def check(place, byte):
        (folder / ".metadata").write_bytes(original[:place] + byte + original[place + 1 :])
        with suppress(CheckpointError):
            tensors = read_checkpoint(folder, Hints()).model.tensors
            assert {tensor.read().tobytes() for tensor in tensors.values()} <= values

    check()


def test_paths_stay_inside(tmp_path):
    folder = save_here(tmp_path / "in", {"a.weight": torch.ones(2)})
    metadata = dcp.FileSystemReader(folder).read_metadata()
    next(iter(metadata.storage_data.values())).relative_path = "../in/__0_0.distcp"
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    assert_refused(folder, "outside the checkpoint")


def test_compression_is_refused(tmp_path):
    class Compression(StreamTransformExtension):  # torch's own needs the zstandard package
        registry_name = staticmethod(lambda: "stream.zstd")
        from_descriptor = transform_from = None

        def get_descriptor(self):
            return "stream.zstd/1"

        def transform_to(self, output):
            return output

    source = save_here(tmp_path / "in", {"a.weight": torch.ones(2)}, _extensions=[Compression()])
    assert_refused(source, "compressed.*stream.zstd/1", UnsupportedCheckpointError)


def test_other_serialization_is_refused(tmp_path):
    state = {"a.weight": torch.ones(200)}
    source = save_here(tmp_path / "in", state, serialization_format=SerializationFormat.SAFETENSORS)
    assert_refused(source, "another serialization format")


def test_folders_without_one_model(tmp_path):
    optimizer = {"state": {"a.weight": {"square_avg": torch.ones(2)}}, "param_groups": [{"lr": 1}]}
    assert_refused(save_here(tmp_path / "optimizer_0", {"opt": optimizer}), "only opt", CheckpointNotFoundError)
    for number in range(2):
        save_here(tmp_path / f"in/pytorch_model_fsdp_{number}", {"model": {"a.weight": torch.ones(2)}})
    assert_refused(tmp_path / "in", "pytorch_model_fsdp_0, pytorch_model_fsdp_1", CheckpointNotFoundError)
