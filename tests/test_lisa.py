import logging
import random

import pytest
import torch
import transformers
from torch import nn

from optimum_ckpt import DynamicLayerActivationCallback as Lisa
from optimum_ckpt import OptionError
from optimum_ckpt.training.layers import find_layers
from optimum_ckpt.training.ranks import ddp_wrappers

from .support.models import tiny_model
from .support.outputs import assert_same_tensors
from .support.training import make_trainer, on, run_ranks, weights


def deep_model(family="llama", depth=6, **settings):
    return tiny_model(family, torch.float32, num_hidden_layers=depth, **settings)


def block():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU())


def nest(**children):
    module = nn.Module()
    for name, child in children.items():
        module.add_module(name, child)
    return module


def layer_of(name):
    return next((int(part) for part in name.split(".") if part.isdigit()), None)


def train_watching(folder, model, lisa, resume=None, **arguments):
    """For each step, the layers that were drawn and the names of the parameters that changed."""
    steps, before = [], {}

    def compare(**_):
        changed = {name for name, value in weights(model).items() if not torch.equal(value, before[name])}
        steps.append((lisa.active_layers_indices, changed))

    probe = on(step_begin=lambda **_: before.update(weights(model)), step_end=compare)
    make_trainer(folder, model, lisa, probe, weight_decay=0.1, **arguments).train(resume)
    return steps


def assert_only_drawn_layers_change(steps, model, frozen=()):
    assert len({tuple(drawn) for drawn, _ in steps}) > 1
    for drawn, changed in steps:
        assert changed == {name for name in weights(model) if layer_of(name) in (None, *drawn)} - set(frozen)


@pytest.mark.parametrize("family", ["llama", "qwen2", "mistral", "mixtral", "gemma", "gpt2"])
def test_exactly_the_drawn_layers_and_the_rest_of_the_model_update(tmp_path, family):
    model = deep_model(family)
    steps = train_watching(tmp_path, model, Lisa(2, 2, model))
    assert_only_drawn_layers_change(steps, model)
    assert [drawn for drawn, _ in steps[::2]] == [drawn for drawn, _ in steps[1::2]]
    assert all(len(set(drawn)) == 2 for drawn, _ in steps)
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize("optimizer", ["adamw_torch_fused", "adafactor", "adagrad", "rmsprop"])
def test_other_optimizers_start_a_returning_layer_afresh(tmp_path, optimizer):
    model = deep_model(depth=2)
    assert_only_drawn_layers_change(train_watching(tmp_path, model, Lisa(1, 1), optim=optimizer), model)


@pytest.mark.parametrize("reentrant", [True, False])
def test_what_the_user_froze_stays_frozen_under_checkpointing_and_accumulation(tmp_path, reentrant):
    model = deep_model()
    frozen = [name for name in weights(model) if layer_of(name) in (0, 3) or "embed" in name or "k_proj" in name]
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    checkpointing = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    steps = train_watching(tmp_path, model, Lisa(2, 1), gradient_accumulation_steps=3, **checkpointing)
    assert_only_drawn_layers_change(steps, model, frozen)
    assert not {0, 3} & {index for drawn, _ in steps for index in drawn}
    assert [name for name, parameter in model.named_parameters() if not parameter.requires_grad] == frozen


def test_a_compiled_model_follows_the_draws(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHDYNAMO_DISABLE")
    graphs = []
    model = torch.compile(deep_model(depth=2), backend=lambda graph, inputs: graphs.append(graph) or graph)
    steps = train_watching(tmp_path, model, Lisa(1, 1), max_steps=4, remove_unused_columns=False)
    assert_only_drawn_layers_change(steps, model)
    assert graphs


def test_gradients_and_optimizer_state_are_those_of_the_active_set(tmp_path):
    model, lisa, shares = deep_model(depth=16), Lisa(2, 1), []

    def measure(optimizer, **_):
        active = [p for name, p in model.named_parameters() if layer_of(name) in (None, *lisa.active_layers_indices)]
        assert {p for p in model.parameters() if p.grad is not None} == set(active)
        held = sum(value.nbytes for state in optimizer.state.values() for value in state.values())
        shares.append(held / sum(2 * parameter.nbytes for parameter in active))

    make_trainer(tmp_path, model, lisa, on(optimizer_step=measure), max_steps=20).train()
    assert len(shares) == 20
    assert 1 <= min(shares) <= max(shares) <= 1.05


def test_the_draw_depends_on_the_seed_alone_and_disturbs_no_generator(tmp_path):
    def draws(lisa, **arguments):
        return [drawn for drawn, _ in train_watching(tmp_path, deep_model(), lisa, max_steps=4, **arguments)]

    assert draws(Lisa(2, 1, seed=7), seed=1) == draws(Lisa(2, 1), seed=7) != draws(Lisa(2, 1), seed=8)
    after = random.random(), torch.rand(1)
    make_trainer(tmp_path, deep_model(), max_steps=4, seed=8).train()
    assert after == (random.random(), torch.rand(1))


@pytest.mark.parametrize("step", [3, 4], ids=["between intervals", "within an interval"])
def test_a_resumed_run_ends_with_the_same_weights(tmp_path, step):
    unbroken, resumed = deep_model(), deep_model(seed=1)
    arguments = {"max_steps": 8, "gradient_accumulation_steps": 2}
    make_trainer(tmp_path, unbroken, Lisa(3, 3), save_steps=step, **arguments).train()
    make_trainer(tmp_path, resumed, Lisa(3, 3), **arguments).train(str(tmp_path / f"checkpoint-{step}"))
    assert_same_tensors(weights(resumed), weights(unbroken))


def test_layers_left_frozen_by_an_interrupted_run_train_in_the_next(tmp_path):
    model = deep_model()
    with pytest.raises(ZeroDivisionError):
        make_trainer(tmp_path, model, Lisa(1, 1), on(step_end=lambda **_: 1 / 0)).train()
    assert_only_drawn_layers_change(train_watching(tmp_path, model, Lisa(4, 1)), model)


def test_draws_are_logged(tmp_path, caplog):
    lisa = Lisa(2, 3)
    with caplog.at_level(logging.INFO, "optimum_ckpt"):
        make_trainer(tmp_path, deep_model(), lisa).train()
    assert caplog.text.count("LISA trains") == 2
    assert f"layers {lisa.active_layers_indices} from step 3" in caplog.text


def test_layers_are_found_by_structure():
    layers = nn.ModuleList(nest(experts=nn.ModuleList(block() for _ in range(8))) for _ in range(3))
    heads = nn.ModuleList(nn.Linear(4, 4) for _ in range(5))
    chatglm = nest(transformer=nest(embedding=nn.Embedding(4, 4), encoder=nest(layers=layers)), heads=heads)
    for model in (chatglm, nn.DataParallel(chatglm), nn.Sequential(nn.Embedding(4, 4), nn.Sequential(*layers))):
        assert find_layers(model) == list(layers)


def test_layers_are_found_beside_a_vision_tower_and_inside_peft():
    peft = pytest.importorskip("peft")
    model = deep_model()
    model.vision = nest(layers=nn.ModuleList(block() for _ in range(9)))
    assert find_layers(peft.get_peft_model(model, peft.LoraConfig())) == list(model.model.layers)


def test_an_ambiguous_model_needs_the_name_of_its_list():
    model = transformers.T5Model(transformers.T5Config(vocab_size=16, d_model=8, d_ff=8, num_layers=2))
    with pytest.raises(OptionError, match=r"encoder\.block, decoder\.block\. Name one with `layers`"):
        Lisa(1, 1, model)
    assert find_layers(nest(module=nest(_orig_mod=model)), "decoder.block") == list(model.decoder.block)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_layers": 0}, "n_layers"),
        ({"n_layers": True}, "n_layers"),
        ({"n_layers": 3}, "the model has 2 to train"),
        ({"interval_steps": 2.5}, "interval_steps"),
        ({"seed": "a"}, "seed"),
        ({"layers": "blocks"}, "It has: model.layers"),
        ({"layers": nn.ModuleList()}, "must be a name"),
        ({"model": "gpt2"}, "torch module"),
        ({"model": nn.Linear(1, 1)}, "No list of layers"),
    ],
    ids=str,
)
def test_bad_arguments_fail_at_once(arguments, message):
    with pytest.raises(OptionError, match=message):
        Lisa(**({"n_layers": 1, "interval_steps": 1, "model": tiny_model()} | arguments))


def test_an_optimizer_without_the_layers_is_refused(tmp_path):
    model = deep_model()
    trainer = make_trainer(tmp_path, model, Lisa(1, 1))
    trainer.optimizer = torch.optim.AdamW(model.lm_head.parameters())
    with pytest.raises(OptionError, match="not in the optimizer"):
        trainer.train()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("deepspeed", "zero.json", "under DeepSpeed"), ("fsdp", True, "under FSDP"), ("ddp_static_graph", True, "static")],
)
def test_fixed_layouts_are_refused(tmp_path, name, value, message):
    trainer = make_trainer(tmp_path, deep_model())
    setattr(trainer.args, name, value)
    with pytest.raises(OptionError, match=message):
        Lisa(1, 1).on_init_end(trainer.args, trainer.state, trainer.control, trainer.model)


PLAIN_SGD = {"optim": "sgd", "learning_rate": 0.1, "gradient_accumulation_steps": 2}


def train_in_two_processes(folder):
    rank = torch.distributed.get_rank()

    def assert_ranks_agree(model):
        gathered = [None, None]
        torch.distributed.all_gather_object(gathered, weights(model))
        assert_same_tensors(*gathered)

    for reentrant in (None, True, False):
        model = deep_model()
        arguments = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
        arguments = PLAIN_SGD | ({} if reentrant is None else arguments)
        trainer = make_trainer(folder, model, **arguments)
        trainer.add_callback(Lisa(2, 2, seed=rank))
        trainer.train()
        assert_ranks_agree(model)
        torch.save(weights(model), folder / f"weights-{reentrant}-{rank}.pt")

    # Without LISA again, the same wrapper must exchange every gradient.
    trainer.remove_callback(Lisa)
    trainer.train()
    assert_ranks_agree(model)

    def assert_buckets_hold_the_active_set(model, **_):
        (wrapper,) = ddp_wrappers(model)
        held = sum(bucket.buffer().numel() for bucket in wrapper.reducer._get_zeros_like_grad_buckets())
        assert held == sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)

    unbroken, resumed, probe = deep_model(), deep_model(), on(save=assert_buckets_hold_the_active_set)
    make_trainer(folder, unbroken, Lisa(2, 3), probe, save_steps=4).train()
    torch.distributed.barrier()
    make_trainer(folder, resumed, Lisa(2, 3)).train(str(folder / "checkpoint-4"))
    assert_same_tensors(weights(resumed), weights(unbroken))

    sharded = torch.distributed.fsdp.fully_shard(deep_model())
    with pytest.raises(OptionError, match="under FSDP"):
        make_trainer(folder, sharded, Lisa(2, 3))


def test_two_processes_train_as_one_does_on_both_their_batches(tmp_path):
    run_ranks(train_in_two_processes, tmp_path)
    alone = deep_model()
    make_trainer(tmp_path, alone, Lisa(2, 2, seed=0), per_device_train_batch_size=4, **PLAIN_SGD).train()
    for reentrant in (None, True, False):
        torch.testing.assert_close(torch.load(tmp_path / f"weights-{reentrant}-1.pt"), weights(alone))
