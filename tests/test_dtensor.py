import json
import pickle
import shutil
from types import SimpleNamespace

import peft
import pytest
import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import fsdp_utils
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

from optimum_ckpt import DamagedCheckpointError, OptionError, UnsupportedCheckpointError, consolidate
from optimum_ckpt.backends import read_checkpoint
from optimum_ckpt.backends.gpu.placements import Cut, local_layout
from optimum_ckpt.backends.hints import Hints
from optimum_ckpt.core import boxes
from optimum_ckpt.core.files import storages_of

from .support.dtensor import fully_sharded, run_ranks, save_rank
from .support.lazy import to_torch
from .support.models import load, logits, tiny_model, tiny_tokenizer
from .support.outputs import assert_refused, assert_same_tensors, tensors_in, truncate

WORLD = 12
ACCELERATE_NAME = "pytorch_model_fsdp_0_rank{rank}.bin"
SIZES = {"vocab_size": 101, "intermediate_size": 25}  # which divide by nothing
LAYOUTS = {  # on a mesh of 2 x 3 x 2
    "replicated": [Replicate(), Replicate(), Replicate()],
    "rows_thrice": [Shard(0), Shard(0), Shard(0)],
    "columns": [Replicate(), Shard(1), Replicate()],
    "boxes": [Shard(1), Shard(0), Shard(2)],
    "packed": [Replicate(), Replicate(), _StridedShard(0, split_factor=2)],
    "packed_both_ways": [_StridedShard(1, split_factor=2), _StridedShard(0, split_factor=2), Replicate()],
}


def llama(**settings):
    return tiny_model(dtype=torch.float32, **SIZES, **settings)


def experts():
    return tiny_model("qwen3_moe")  # 4 experts, so most ranks hold none


def lora():
    config = peft.LoraConfig(r=3, lora_alpha=7, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(llama(), config)


def numbered(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).reshape(shape)


def distributed(tensor, mesh, placements):
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def fsdp1_state(kind, **options):
    model = FullyShardedDataParallel(llama(), device_id=torch.device("cpu"), **options)
    with FullyShardedDataParallel.state_dict_type(model, kind):
        return model.state_dict()


def with_tensor_parallelism(model, mesh):
    plan = {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer, mesh["tp"], plan, src_data_rank=None)
    return fully_sharded(model, mesh["dp"])


def save_everything(root):
    """One set of ranks writes every checkpoint, because starting them takes longer than saving."""
    rank = dist.get_rank()
    flat = init_device_mesh("cpu", (WORLD,), mesh_dim_names=("fsdp",))
    hybrid = init_device_mesh("cpu", (3, 4), mesh_dim_names=("ddp", "fsdp"))
    crossed = init_device_mesh("cpu", (6, 2), mesh_dim_names=("dp", "tp"))
    cube = init_device_mesh("cpu", (2, 3, 2))

    state = fully_sharded(llama(), flat).state_dict()
    save_rank(state, root / "fsdp2")
    save_rank(state, root / "accelerate", ACCELERATE_NAME)
    save_rank(fully_sharded(llama(), hybrid).state_dict(), root / "hybrid")
    save_rank(with_tensor_parallelism(llama(), crossed).state_dict(), root / "fsdp2_tp")
    save_rank(fsdp1_state(StateDictType.SHARDED_STATE_DICT, device_mesh=flat), root / "fsdp1")
    state = fsdp1_state(StateDictType.SHARDED_STATE_DICT)
    save_rank(state, root / "sharded_tensor")
    save_rank(state, root / "accelerate_sharded_tensor", ACCELERATE_NAME)
    save_rank(fsdp1_state(StateDictType.LOCAL_STATE_DICT), root / "flat", "pytorch_model_fsdp_rank{rank}.bin")
    save_rank(fully_sharded(llama(tie_word_embeddings=True), flat).state_dict(), root / "tied")
    save_rank(fully_sharded(experts(), flat).state_dict(), root / "experts")
    save_rank(fully_shard(lora(), mesh=flat).state_dict(), root / "lora")

    state = {name: distributed(numbered(12, 8, 3), cube, placements) for name, placements in LAYOUTS.items()}
    state["shuffled"] = distributed(numbered(29), DeviceMesh("cpu", [*range(1, WORLD), 0]), [Shard(0)])
    state["part_of_mesh"] = distributed(numbered(9, 2), hybrid["fsdp"], [Shard(0)])
    state["some_ranks"] = distributed(numbered(5, 2), DeviceMesh("cpu", [3, 7]), [Shard(0)])
    state["scalar"] = distributed(numbered(), flat, [Replicate()])
    state["nothing"] = distributed(numbered(0, 3), flat, [Shard(0)])
    state["plain"], state["layer._extra_state"] = numbered(4, 3), None
    save_rank(state, root / "layouts")

    own = torch.full((2, 2), float(rank))
    save_rank({"mean": own[0], "drifted": DTensor.from_local(own, hybrid, [Replicate(), Shard(0)])}, root / "drifted")
    save_rank({"w": own}, root / "cut_by_hand")
    save_rank({"w": DTensor.from_local(own, hybrid["fsdp"], [Shard(0)])}, root / "cut_across_meshes")
    save_rank({"w": DTensor.from_local(own, flat, [Partial()])}, root / "partial")
    save_rank({"w": DTensor.from_local(own, flat, [Shard(0)], shape=(23, 2), stride=(2, 1))}, root / "misshapen")


def save_alone(root):
    save_rank(fully_sharded(llama(), init_device_mesh("cpu", (1,))).state_dict(), root / "one_rank")
    save_rank(fsdp1_state(StateDictType.SHARDED_STATE_DICT), root / "one_rank_fsdp1", ACCELERATE_NAME)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    for name, model in {"llama": llama(), "tied": llama(tie_word_embeddings=True), "experts": experts()}.items():
        model.save_pretrained(root / "expected" / name)
    lora().save_pretrained(root / "expected/lora")
    run_ranks(WORLD, save_everything, root)
    run_ranks(1, save_alone, root)
    return root


@pytest.fixture
def copy(saved, tmp_path):
    return lambda name, to="checkpoint": shutil.copytree(saved / name, tmp_path / to, dirs_exist_ok=True)


@pytest.mark.parametrize(
    "name",
    [
        *("fsdp2", "fsdp1", "hybrid", "fsdp2_tp", "sharded_tensor", "accelerate", "accelerate_sharded_tensor"),
        *("one_rank", "one_rank_fsdp1", "tied", "experts"),
    ],
)
def test_model_is_restored(saved, tmp_path, name):
    expected = saved / "expected" / (name if name in ("tied", "experts") else "llama")
    result = consolidate(saved / name, tmp_path / "out", config=expected)
    assert (result.source_format, result.parallelism) == ("dtensor", {"ranks": 1 if "one_rank" in name else WORLD})
    assert not [note for note in result.notes if "Replicas" in note]
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors_in(expected))
    assert torch.equal(logits(load(result.output)), logits(load(expected)))


def test_pickles_of_torch_2_4(case, tmp_path):
    folder = case("gpu/verl_fsdp1_llama_w2_torch24")
    consolidate(folder / "checkpoint", tmp_path / "out")
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors_in(folder / "expected"))
    load(tmp_path / "out")


def test_every_kind_of_placement(saved):
    model = read_checkpoint(saved / "layouts", Hints()).model
    expected = dict.fromkeys(LAYOUTS, numbered(12, 8, 3))
    expected |= {"shuffled": numbered(29), "part_of_mesh": numbered(9, 2), "some_ranks": numbered(5, 2)}
    expected |= {"scalar": numbered(), "nothing": numbered(0, 3), "plain": numbered(4, 3)}
    tensors = pickle.loads(pickle.dumps(model.tensors))  # as Ray sends them
    assert_same_tensors({name: to_torch(tensor) for name, tensor in tensors.items()}, expected)
    assert model.notes == ("Left out layer._extra_state: not tensors.",)


def test_every_shard_is_known_to_the_crc_check(saved):
    tensors = read_checkpoint(saved / "fsdp2", Hints()).model.tensors.values()
    shards = sum(len(torch.empty(tensor.shape).chunk(WORLD)) for tensor in tensors)
    assert len({storage for storage in storages_of(tensors) if storage.crc}) == shards


@pytest.mark.parametrize("inner", ["", "actor", "actor/model_world_size_12_rank_5.pt"])
def test_verl_step(saved, copy, tmp_path, inner):
    actor, step = copy("fsdp2", "global_step_40/actor"), tmp_path / "global_step_40"
    copy("experts", "global_step_40/critic")
    llama().config.save_pretrained(actor / "huggingface")
    tiny_tokenizer().save_pretrained(actor / "huggingface")
    result = consolidate(step / inner, tmp_path / "out")
    assert_same_tensors(tensors_in(result.output), tensors_in(saved / "expected/llama"))
    assert (result.output / "tokenizer.json").read_bytes() == (actor / "huggingface/tokenizer.json").read_bytes()
    assert any("critic" in note for note in result.notes) == (not inner)
    assert read_checkpoint(step / inner, Hints()).step == 40


def test_verl_lora_takes_alpha_from_its_metadata(saved, copy, tmp_path):
    actor = copy("lora", "global_step_1/actor")
    (actor / "lora_train_meta.json").write_text(json.dumps({"r": 3, "lora_alpha": 7, "task_type": "CAUSAL_LM"}))
    consolidate(actor.parent, tmp_path / "out")
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors_in(saved / "expected/lora"))
    assert torch.equal(logits(peft.PeftModel.from_pretrained(llama(), tmp_path / "out")), logits(lora()))


def test_accelerate_names_its_files_as_we_expect(saved, tmp_path):
    if "use_dcp" not in fsdp_utils.save_fsdp_model.__code__.co_varnames:
        pytest.skip("this accelerate always saves through DCP")

    def save():
        plugin = SimpleNamespace(
            fsdp_version=2, state_dict_type=StateDictType.SHARDED_STATE_DICT, state_dict_config=None
        )
        PartialState(cpu=True)
        model = fully_sharded(llama(), init_device_mesh("cpu", (2,)))
        accelerator = SimpleNamespace(process_index=dist.get_rank())
        fsdp_utils.save_fsdp_model(plugin, accelerator, model, tmp_path / "checkpoint", use_dcp=False)

    run_ranks(2, save)
    consolidate(tmp_path / "checkpoint", tmp_path / "out")
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors_in(saved / "expected/llama"))


def test_several_saves_in_one_folder(saved, copy, tmp_path):
    copy("one_rank")
    folder = copy("experts")
    assert_refused(folder, "model_world_size_12_rank_0.pt, model_world_size_1_rank_0.pt", OptionError)
    assert consolidate(folder / "model_world_size_12_rank_0.pt", tmp_path / "named").parallelism == {"ranks": WORLD}
    (folder / "fsdp_config.json").write_text(json.dumps({"FSDP_version": 2, "world_size": 1}))
    consolidate(folder, tmp_path / "out")
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors_in(saved / "expected/llama"))


@pytest.mark.parametrize("rank", [0, 5, WORLD - 1])
@pytest.mark.parametrize("name", ["fsdp2", "hybrid", "sharded_tensor", "accelerate", "accelerate_sharded_tensor"])
def test_lost_or_short_rank_is_refused(copy, name, rank):
    folder = copy(name)
    (file,) = folder.glob(f"*rank{'' if 'accelerate' in name else '_'}{rank}.*")
    truncate(file)
    assert_refused(folder, f"{file.name} is cut short")
    file.unlink()
    assert_refused(folder, f"lacks rank {rank} of {WORLD}: there is no {file.name}")


@pytest.mark.parametrize(
    ("source", "match"),
    [
        ("fsdp2/model_world_size_12_rank_2.pt", "do not fit together"),
        ("experts/model_world_size_12_rank_3.pt", "from one save"),
    ],
)
def test_foreign_rank_file_is_refused(saved, copy, source, match):
    folder = copy("fsdp2")
    shutil.copy(saved / source, folder / "model_world_size_12_rank_3.pt")
    assert_refused(folder, match)


def test_replicas_that_differ_are_reported(saved, tmp_path):
    result = consolidate(saved / "drifted", tmp_path / "out")
    assert any("Replicas differ between ranks for mean, drifted" in note for note in result.notes)
    first_replica = numbered(4, 1).repeat_interleave(2, 0).expand(8, 2)
    assert_same_tensors(tensors_in(result.output), {"mean": torch.zeros(2), "drifted": first_replica})


@pytest.mark.parametrize(
    ("name", "match", "error"),
    [
        ("flat", "LOCAL_STATE_DICT", UnsupportedCheckpointError),
        ("partial", "w in .* has the placement Partial", UnsupportedCheckpointError),
        ("cut_by_hand", "w differs between .*rank_0.pt and .*rank_1.pt", UnsupportedCheckpointError),
        ("cut_across_meshes", "w differs between .*rank_0.pt and .*rank_4.pt", UnsupportedCheckpointError),
        ("misshapen", r"rank_11.pt has a shard of shape \[2, 2\].* call for \[1, 2\]", DamagedCheckpointError),
    ],
)
def test_what_cannot_be_joined_is_refused(copy, name, match, error):
    assert_refused(copy(name), match, error)


def held(whole, cuts):
    shape, places = local_layout(tuple(whole.shape), tuple(cuts))
    local = torch.full(shape, -1.0)
    for place, box in places:
        local[boxes.index(box)] = whole[boxes.index(place)]
    return local


def torch_share(tensor, placement, cut):
    return placement._split_tensor(tensor, cut.ranks, with_padding=False)[0][cut.position]


shapes = st.lists(st.integers(1, 40), min_size=2, max_size=2)
cuts = st.integers(1, 5).flatmap(lambda n: st.builds(Cut, st.integers(0, 1), st.just(n), st.integers(0, n - 1)))


@settings(max_examples=200)
@given(shapes, st.lists(cuts, max_size=3), st.randoms(use_true_random=False))
def test_split_factors_give_the_order_of_the_cuts(shape, cuts, random):
    """As FSDP2 records that tensor parallelism came first, in any order and with uneven sizes."""
    order = random.sample(range(len(cuts)), len(cuts))
    expected, recorded = numbered(*shape), list(cuts)
    for done, number in enumerate(order):
        cut = cuts[number]
        expected = torch_share(expected, Shard(cut.axis), cut)
        before = [cuts[other].ranks for other in order[:done] if other > number and cuts[other].axis == cut.axis]
        recorded[number] = cut._replace(split_factor=torch.Size(before).numel())
    assert held(numbered(*shape), recorded).flatten().tolist() == expected.flatten().tolist()


@given(shapes, cuts, st.integers(2, 5))
def test_other_split_factors_interleave(shape, cut, factor):
    expected = torch_share(numbered(*shape), _StridedShard(cut.axis, split_factor=factor), cut)
    assert held(numbered(*shape), [cut._replace(split_factor=factor)]).flatten().tolist() == expected.flatten().tolist()
