from collections import defaultdict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from optimum_ckpt import CheckpointNotFoundError, OptionError, UnsupportedCheckpointError, consolidate
from optimum_ckpt.backends import read_checkpoint
from optimum_ckpt.backends.candidates import Kind, choose
from optimum_ckpt.backends.hints import Hints

from .support.models import load, logits, save_tiny, tiny_model
from .support.outputs import assert_refused, assert_same_tensors, tensors_in, truncate

LIGHTNING = {"pytorch-lightning_version": "2.6.6"}


@pytest.fixture(scope="module")
def state():
    return tiny_model().state_dict()


@pytest.fixture(scope="module")
def other():
    return tiny_model(seed=1).state_dict()


@pytest.fixture
def save(tmp_path):
    def write(content, name="step.pt", **options):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        torch.save(content, tmp_path / "in" / name, **options)
        return tmp_path / "in" / name

    return write


def optimizer_state():
    layer = torch.nn.Linear(3, 3)
    optimizer = torch.optim.RMSprop(layer.named_parameters())
    layer(torch.ones(3)).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


def under(prefix, state):
    return {f"{prefix}.{name}": tensor for name, tensor in state.items()}


def assert_gives(source, state, output, **options):
    result = consolidate(source, output, overwrite=True, **options)
    assert_same_tensors(tensors_in(output), state)
    return " ".join(result.notes)


@pytest.mark.parametrize("name", ["", "epoch=0-step=2.ckpt"])
def test_lightning_case(case, tmp_path, name):
    folder = case("gpu/lightning_gpt2_tied")
    source, expected = folder / "checkpoint" / name, folder / "expected"
    assert_gives(source, tensors_in(expected), tmp_path / "out", config=expected)
    assert torch.equal(logits(load(tmp_path / "out")), logits(load(expected)))
    checkpoint = read_checkpoint(source, Hints())
    assert (checkpoint.format, checkpoint.step, checkpoint.folder) == ("lightning", 2, folder / "checkpoint")


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("key", ["state_dict", "model", "module", "model_state_dict", "net"])
def test_wrappers(save, state, tmp_path, key, is_zip):
    rest = {"opt": optimizer_state(), "step": 3, "loss": torch.tensor(0.5), "rng_state": torch.get_rng_state()}
    source = save({key: state} | rest, _use_new_zipfile_serialization=is_zip)
    assert f"Left out opt, loss, rng_state; the weights are those under {key}." in assert_gives(
        source, state, tmp_path / "out"
    )
    assert read_checkpoint(source, Hints()).step == 3


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: state | {"step": torch.tensor(3), "model.norm._extra_state": torch.ones(4), "epoch": 1},
        lambda state: [state, optimizer_state()],
        lambda state: {"state": {"model": defaultdict(None, state), "optimizers": {"Adam": optimizer_state()}}},
        lambda state: {"model": state, "state_dict": state},
        lambda state: {"model": {name: torch.nn.Parameter(tensor) for name, tensor in state.items()}},
        lambda state: {"state_dict": under("module", state)},
        lambda state: (
            {"state_dict": under("opt", state), "callbacks": {"best": {"a.ckpt": torch.tensor(1.0)}}} | LIGHTNING
        ),
        lambda state: {"state_dict": state} | LIGHTNING,
    ],
)
def test_shapes_of_training_state(save, state, tmp_path, wrap):
    assert_gives(save(wrap(state)), state, tmp_path / "out")


def test_parameters_with_attributes_other_dtypes_and_no_crc(save, tmp_path):
    dtypes = (torch.float64, torch.int16, torch.int8, torch.bool, torch.float8_e5m2)
    state = {f"a.{number}": torch.arange(4).to(dtype) for number, dtype in enumerate(dtypes)}
    state["a.weight"] = torch.nn.Parameter(torch.ones(2))
    state["a.weight"].is_sharded = False
    torch.serialization.set_crc32_options(False)
    try:
        source = save(state)
    finally:
        torch.serialization.set_crc32_options(True)
    assert_gives(source, state, tmp_path / "out")


def test_a_folder_with_one_weights_file(save, tmp_path):
    model = save_tiny(tmp_path / "expected")
    folder = save(model.state_dict(), "pytorch_model_fsdp.bin").parent
    for name in ("optimizer.bin", "scheduler.pt", "rng_state_0.pth", "random_states_0.pkl", "adam.pt"):
        save(optimizer_state(), name)
    (folder / "last.ckpt").symlink_to("pytorch_model_fsdp.bin")
    model.config.save_pretrained(folder)
    consolidate(folder)
    assert torch.equal(logits(load(folder)), logits(model))


def test_a_lone_safetensors_file(state, tmp_path):
    save_file(state, tmp_path / "final.safetensors")
    assert_gives(tmp_path / "final.safetensors", state, tmp_path / "out")
    assert_gives(tmp_path, state, tmp_path / "out")


def test_several_steps_are_listed_even_if_one_is_damaged(save, state):
    save(state, "step-1.ckpt")
    truncate(newest := save(state, "step-2.ckpt"))
    assert_refused(newest.parent, "step-1.ckpt, step-2.ckpt", CheckpointNotFoundError)


def test_ema_weights_need_a_choice(save, state, other, tmp_path):
    source = save({"model": state, "ema_state_dict": under("module", other) | {"n_averaged": torch.tensor(4)}})
    assert_refused(source, r"\(model, ema_state_dict\).*--weights", OptionError)
    assert_refused(source, "--weights best .* model, ema_state_dict", OptionError, weights="best")
    assert "Left out ema_state_dict" in assert_gives(source, state, tmp_path / "out", weights="model")
    assert "Left out model" in assert_gives(source, other, tmp_path / "out", weights="ema")


def test_a_lightning_module_with_two_models(save, state, other, tmp_path):
    both = under("model", state) | under("ema_model", other)
    source = save({"state_dict": both} | LIGHTNING)
    assert_refused(source, "state_dict.model, state_dict.ema_model.*`--weights state_dict`", OptionError)
    for wanted, expected in (("model", state), ("ema_model", other), ("state_dict", both)):
        assert_gives(source, expected, tmp_path / "out", weights=wanted)


def test_weights_can_name_a_prefix_of_a_flat_file(save, state, other, tmp_path):
    source = save(under("student", state) | under("teacher", other))
    assert "Left out student;" in assert_gives(source, other, tmp_path / "out", weights="teacher")


@given(
    st.sets(
        st.lists(st.sampled_from(["model", "ema", "optim", "a.weight", "step", "0"]), min_size=1, max_size=3).map(tuple)
    )
)
def test_every_tensor_is_chosen_or_named(entries):
    try:
        choice = choose(dict.fromkeys(sorted(entries)[:6], Kind.ARRAY), None, "file")
    except (OptionError, CheckpointNotFoundError):
        return
    named = "".join(choice.notes).removeprefix("Left out ").split(";")[0].removesuffix(".").split(", ")
    for keys in sorted(entries)[:6]:
        assert keys in choice.keys.values() or any(f"{'.'.join(keys)}.".startswith(f"{name}.") for name in named)


@pytest.mark.parametrize("is_zip", [True, False])
def test_short_file(save, state, is_zip):
    truncate(source := save({"model": state}, _use_new_zipfile_serialization=is_zip))
    assert_refused(source.parent, "step.pt is cut short")


@pytest.mark.parametrize(
    "name", ["pytorch_model-00001-of-00002.bin", "mp_rank_00/model_optim_rng.pt", "consolidated.01.pth"]
)
def test_one_shard_is_not_a_model(save, state, name):
    assert_refused(save(state, name), "one shard", UnsupportedCheckpointError)


def test_what_is_not_a_state_dict(save, state):
    layer = torch.nn.Linear(2, 2)
    for content in (layer, {"model": layer, "epoch": 1}):
        assert_refused(save(content), "pickled torch.nn.modules.linear.Linear", UnsupportedCheckpointError)
    assert_refused(save(state | {"a.weight": torch.eye(2).to_sparse()}), "a.weight in", UnsupportedCheckpointError)
    assert_refused(save(optimizer_state()), "no model weights, only state, param_groups", CheckpointNotFoundError)
    assert_refused(save(torch.ones(3)), "no model weights", CheckpointNotFoundError)


def test_nothing_in_the_pickle_runs(save, state, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "marker"), "w")

    assert_gives(save({"model": state, "args": Payload()}), state, tmp_path / "out")
    assert_refused(save(state | {"a.weight": Payload()}), "was not run", UnsupportedCheckpointError)
    assert not (tmp_path / "marker").exists()


def test_cycles_and_deep_nesting(save, state, tmp_path):
    content = {"model": state}
    content["self"] = content
    assert_gives(save(content), state, tmp_path / "out")
    for _ in range(40):
        content = {"inner": content}
    assert_refused(save(content), "nested more than")
