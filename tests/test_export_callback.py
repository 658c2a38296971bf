import errno
import logging
import os
import runpy
import shutil
import sys
import threading
import types
from itertools import count

import peft
import pytest
import torch
import transformers

from optimum_ckpt import (
    BitNetCallback,
    DamagedCheckpointError,
    ExportCallback,
    OptionError,
    OutputError,
    consolidate,
    quantize,
)

from .support.models import load, logits, relative_error, save_tiny, tiny_model, tiny_tokenizer
from .support.neuron import save_neuron
from .support.outputs import assert_same_tensors, read_config, tensors_in
from .support.training import ROOT, make_trainer, on, run_ranks, weights, with_fsdp

PATIENCE = 120  # seconds after which a stuck test fails


@pytest.fixture
def model():
    return tiny_model(dtype=torch.float32)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def assert_packs(output, checkpoint, scratch):
    expected = quantize(checkpoint, scratch, scheme="bitnet", overwrite=True).output
    assert_same_tensors(tensors_in(output), tensors_in(expected))


class Gate:
    """A `progress` option that holds the conversions back until it is opened."""

    def __init__(self):
        self.entered, self.opened = threading.Event(), threading.Event()

    def __call__(self, done, total):
        self.entered.set()
        assert self.opened.wait(PATIENCE)


def test_each_checkpoint_also_exists_packed(tmp_path, model, caplog):
    run, callback = tmp_path / "run", BitNetCallback()
    with caplog.at_level(logging.INFO, "optimum_ckpt"):
        make_trainer(run, model, callback, tokenizer=tiny_tokenizer(), save_steps=3).train()
    assert names_in(run) == ["checkpoint-3", "checkpoint-3-quantized", "checkpoint-6", "checkpoint-6-quantized"]
    for step, release in zip((3, 6), callback.exports, strict=True):
        assert (release.source, release.output) == (run / f"checkpoint-{step}", run / f"checkpoint-{step}-quantized")
        assert_packs(release.output, release.source, tmp_path / "expected")
        assert f"Exported step {step} to {release.output}" in caplog.text
    assert load(release.output).model.layers[0].mlp.up_proj.weight.dtype == torch.uint8
    assert (release.output / "tokenizer.json").read_bytes() == (release.source / "tokenizer.json").read_bytes()


def test_the_example_learns_and_its_packed_model_matches(tmp_path):
    difference, accuracy = runpy.run_path(str(ROOT / "examples/train_bitnet.py"))["main"](str(tmp_path))
    assert difference < 2e-3
    assert accuracy > 0.95


@pytest.mark.parametrize("with_best", [False, True])
@pytest.mark.parametrize("limit", [1, 2, 3, 4])
def test_the_trainer_keeps_what_it_would_keep_anyway(tmp_path, limit, with_best):
    def train(run, *callbacks):
        """Dates the saves a minute apart, since the Trainer ignores times that are less than a second apart."""
        scores, kept = count(), []

        def record(state, **_):
            os.utime(run / f"checkpoint-{state.global_step}", (60 * state.global_step,) * 2)
            kept.append({path.name: path.stat().st_mtime for path in run.glob("checkpoint-*")})

        best = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "score"}
        best |= {"load_best_model_at_end": True, "metrics": lambda _: {"score": -abs(next(scores) - 1)}}
        arguments = {"save_steps": 1, "save_total_limit": limit, **(best if with_best else {})}
        make_trainer(run, tiny_model(dtype=torch.float32), on(save=record), *callbacks, **arguments).train()
        return kept, names_in(run)

    callback = BitNetCallback()
    every_other_step = on(step_begin=lambda state, **_: state.global_step % 2 or callback.wait())
    kept, final = train(tmp_path / "ours", callback, every_other_step)
    assert (kept, final) == train(tmp_path / "plain")
    assert len(final) == limit
    assert ("checkpoint-2" in final) == with_best
    for name in final:
        assert_packs(tmp_path / "ours" / name / "quantized", tmp_path / "plain" / name, tmp_path / "expected")


def test_training_runs_ahead_and_rotation_does_no_harm(tmp_path, model):
    gate, seen = Gate(), {}

    def after_save(state, **_):
        assert gate.entered.wait(PATIENCE)
        seen[state.global_step] = weights(model)
        if state.global_step == 6:
            assert not (tmp_path / "run/checkpoint-2").exists()
            assert not list(tmp_path.glob("out/step-*"))
            gate.opened.set()

    callback = ExportCallback(tmp_path / "out/step-{step}", progress=gate)
    make_trainer(tmp_path / "run", model, callback, on(save=after_save), save_steps=2, save_total_limit=1).train()
    assert names_in(tmp_path / "run") == ["checkpoint-6"]
    assert [release.step for release in callback.exports] == [2, 4, 6]
    for step, expected in seen.items():
        assert_same_tensors(tensors_in(tmp_path / f"out/step-{step}"), expected)


def test_an_export_does_not_bring_a_rotated_checkpoint_back(tmp_path, model):
    gate = Gate()
    probe = on(save=lambda state, **_: gate.opened.set() if state.global_step == 6 else gate.entered.wait(PATIENCE))
    callback = BitNetCallback(progress=gate)
    make_trainer(tmp_path, model, callback, probe, save_steps=2, save_total_limit=1).train()
    assert names_in(tmp_path) == ["checkpoint-6"]
    assert [release.output for release in callback.exports] == [tmp_path / "checkpoint-6/quantized"]


def test_exports_can_go_to_object_storage(tmp_path, model):
    callback = ExportCallback(f"memory://{tmp_path.name}/step-{{step}}")
    make_trainer(tmp_path / "run", model, callback, save_steps=3, save_total_limit=1).train()
    assert [release.output.name for release in callback.exports] == ["step-3", "step-6"]
    assert_same_tensors(tensors_in(consolidate(str(callback.exports[-1]), tmp_path / "back").output), weights(model))


def test_without_hard_links_training_waits_instead(tmp_path, model, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    callback, counts = ExportCallback(tmp_path / "latest"), []
    probe = on(save=lambda **_: counts.append(len(callback.exports)))
    trainer = make_trainer(tmp_path / "run", model, callback, probe, tokenizer=tiny_tokenizer(), save_steps=2)
    trainer.args.save_total_limit = 1
    trainer.train()
    assert counts == [1, 2, 3]
    assert_same_tensors(tensors_in(tmp_path / "latest"), weights(model))
    assert (tmp_path / "latest/tokenizer.json").exists()


@pytest.mark.parametrize("limit", [None, 2])
def test_a_step_that_is_saved_again_during_its_export(tmp_path, model, limit, caplog):
    gate, saves = Gate(), count(1)

    def save_again(control, **_):
        assert gate.entered.wait(PATIENCE)
        model.lm_head.weight.data += 1
        control.should_save = True

    probe = on(epoch_end=save_again, save=lambda **_: next(saves) == 2 and gate.opened.set())
    make_trainer(tmp_path, model, ExportCallback(progress=gate), probe, save_steps=6, save_total_limit=limit).train()
    output = tmp_path / ("checkpoint-6/exported" if limit else "checkpoint-6-exported")
    assert_same_tensors(tensors_in(output), weights(model))
    assert "not exported" not in caplog.text


@pytest.mark.parametrize("limit", [None, 3])
def test_a_resumed_run_replaces_later_exports_and_clears_what_a_kill_left(tmp_path, model, limit):
    arguments = {"save_steps": 2, "save_total_limit": limit}
    make_trainer(tmp_path, model, ExportCallback(), **arguments).train()
    before = names_in(tmp_path)
    (tmp_path / "_optimum-ckpt-killed/source").mkdir(parents=True)
    resumed, callback = tiny_model(dtype=torch.float32), ExportCallback()
    make_trainer(tmp_path, resumed, callback, weight_decay=0.5, seed=1, **arguments).train(f"{tmp_path}/checkpoint-4")
    assert names_in(tmp_path) == before
    assert not torch.equal(resumed.lm_head.weight, model.lm_head.weight)
    assert_same_tensors(tensors_in(callback.exports[-1].output), weights(resumed))


def test_a_failure_is_logged_at_once_and_raised_at_the_end(tmp_path, model, caplog):
    def damage(state, **_):
        if state.global_step in (1, 3):
            (tmp_path / f"checkpoint-{state.global_step}/model.safetensors").write_bytes(b"")

    def check_log(state, **_):
        callback.wait()
        assert ("Step 1 was not exported" in caplog.text) == (state.global_step >= 1)

    callback = BitNetCallback()
    trainer = make_trainer(tmp_path, model, on(save=damage, step_begin=check_log), callback, save_steps=1, max_steps=4)
    with pytest.raises(DamagedCheckpointError, match=f"{tmp_path}/checkpoint-1/model.safetensors.*failed too: 3"):
        trainer.train()
    assert [release.step for release in callback.exports] == [2, 4]
    assert not list(tmp_path.glob("_*"))


def test_an_unwritable_output_does_not_stop_training(tmp_path, model):
    (tmp_path / "file").touch()
    trainer = make_trainer(tmp_path / "run", model, ExportCallback(tmp_path / "file/out"), save_steps=3)
    with pytest.raises(OutputError, match="Step 3 was not exported"):
        trainer.train()
    assert names_in(tmp_path / "run") == ["checkpoint-3", "checkpoint-6"]


BEST_IS_2 = {
    "save_steps": 2,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "metric_for_best_model": "epoch",
    "greater_is_better": False,
    "load_best_model_at_end": True,
}


@pytest.mark.parametrize(
    ("arguments", "step", "kept"),
    [({}, 6, []), ({"save_steps": 4}, 6, [4, 6]), (BEST_IS_2 | {"save_total_limit": 1}, 2, [2])],
    ids=["never saved", "last", "best"],
)
def test_only_at_end_exports_the_model_that_train_leaves(tmp_path, model, arguments, step, kept):
    scores, callback = count(), ExportCallback(only_at_end=True)
    metrics = {"metrics": lambda _: {"epoch": next(scores)}}
    make_trainer(tmp_path, model, callback, tokenizer=tiny_tokenizer(), **metrics, **arguments).train()
    assert names_in(tmp_path) == [*(f"checkpoint-{number}" for number in kept), "exported"]
    assert [release.step for release in callback.exports] == [step]
    assert_same_tensors(weights(load(tmp_path / "exported")), weights(model))
    assert (tmp_path / "exported/tokenizer.json").exists()


def test_only_at_end_can_average_the_last_steps(tmp_path, model):
    make_trainer(tmp_path, model, ExportCallback(only_at_end=True, average_last=2), save_steps=2).train()
    first, second = (tensors_in(tmp_path / f"checkpoint-{step}") for step in (4, 6))
    torch.testing.assert_close(tensors_in(tmp_path / "exported"), {n: (first[n] + second[n]) / 2 for n in first})


def with_lora(base):
    torch.manual_seed(0)
    return peft.get_peft_model(load(base), peft.LoraConfig(r=2, lora_alpha=6, use_rslora=True, task_type="CAUSAL_LM"))


def test_lora_is_merged_or_kept_where_resuming_does_not_find_it(tmp_path):
    save_tiny(tmp_path / "base", dtype=torch.float32)
    model, run = with_lora(tmp_path / "base"), tmp_path / "run"
    callbacks = ExportCallback(tmp_path / "merged"), ExportCallback(merge_lora=False)
    make_trainer(run, model, *callbacks, save_steps=3, save_total_limit=2).train()
    assert relative_error(logits(load(tmp_path / "merged")), logits(model.eval())) < 1e-5
    assert_same_tensors(tensors_in(run / "checkpoint-6/exported/adapter"), tensors_in(run / "checkpoint-6"))

    resumed = with_lora(tmp_path / "base")
    make_trainer(run, resumed).train(str(run / "checkpoint-3"))
    assert_same_tensors(weights(resumed), weights(model))


def test_zero_shards_are_exported(tmp_path, model, case):
    recorded = case("gpu/zero3_trainer_llama_tied_w3")

    class Replaying(transformers.Trainer):
        def save_model(self, output_dir, **_):
            shutil.copytree(recorded / "checkpoint", output_dir)

    callback = ExportCallback(dtype="float32")
    make_trainer(tmp_path / "run", model, callback, kind=Replaying, save_steps=2, max_steps=2).train()
    assert callback.exports[0].source_format.startswith("deepspeed")
    assert_same_tensors(tensors_in(callback.exports[0].output), tensors_in(recorded / "expected"))


def test_an_asynchronous_neuron_save_is_exported_once_it_is_whole(tmp_path, model, monkeypatch):
    """As in optimum-neuron, `done` comes first, and the shards are there only once the ranks have waited for them."""
    unwritten, seen = [], {}

    def finalize_checkpoint():
        while unwritten:
            save_neuron(*unwritten.pop(), model.config.to_diff_dict(), tp=2)

    class Asynchronous(transformers.Trainer):
        def save_model(self, output_dir, **_):
            finalize_checkpoint()
            folder, seen[self.state.global_step] = tmp_path / output_dir, weights(model)
            (folder / "shards").mkdir(parents=True)
            (folder / "shards/done").touch()
            unwritten.append((folder, weights(model)))

    library = types.SimpleNamespace(finalize_checkpoint=finalize_checkpoint)
    monkeypatch.setitem(sys.modules, "neuronx_distributed.trainer.checkpoint", library)
    callback = ExportCallback(tmp_path / "out/{step}")
    trainer = make_trainer(tmp_path / "run", model, callback, kind=Asynchronous, save_steps=2, save_total_limit=1)
    trainer.args.async_save = True
    trainer.train()
    assert [(release.step, release.source_format) for release in callback.exports] == [(n, "neuron") for n in (2, 4, 6)]
    for step, expected in seen.items():
        assert_same_tensors(tensors_in(tmp_path / f"out/{step}"), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schem": "bitnet"}, "Did you mean 'scheme'"),
        ({"scheme": "int3"}, "no scheme 'int3'"),
        ({"dtype": "int8"}, "dtype"),
        ({"step": "best"}, "only_at_end"),
        ({"run": "other"}, "own run"),
    ],
    ids=str,
)
def test_bad_options_fail_at_once(options, message):
    with pytest.raises(OptionError, match=message):
        ExportCallback(**options)


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (["checkpoint-{step}-packed"], "against save_total_limit"),
        (["checkpoint-{step}"], "belongs to the Trainer"),
        (["same", "same"], "Two callbacks"),
    ],
    ids=str,
)
def test_a_harmful_place_is_refused_before_the_first_step(tmp_path, model, outputs, message):
    callbacks = [BitNetCallback(tmp_path / output) for output in outputs]
    trainer = make_trainer(tmp_path, model, *callbacks, save_steps=1, save_total_limit=2)
    with pytest.raises(OptionError, match=message):
        trainer.train()
    assert trainer.state.global_step == 0


def export_in_two_processes(folder):
    is_first = torch.distributed.get_rank() == 0
    model, callback = tiny_model(dtype=torch.float32), ExportCallback()
    make_trainer(folder / "ddp", model, callback, save_steps=2, save_total_limit=2).train()
    assert bool(callback.exports) == is_first
    assert names_in(folder / "ddp") == ["checkpoint-4", "checkpoint-6"]
    assert_same_tensors(tensors_in(folder / "ddp/checkpoint-6/exported"), weights(model))

    with pytest.raises(OutputError, match="Step 6 was not exported"):
        make_trainer(folder / "failing", model, ExportCallback(folder / "rendezvous/out"), save_steps=6).train()

    def gathered(model):
        return {name: value.full_tensor() for name, value in weights(model).items()}

    # These saves hold neither a config nor a tokenizer.
    model, callbacks = tiny_model(dtype=torch.float32), (BitNetCallback(), ExportCallback(only_at_end=True))
    with_fsdp(make_trainer(folder / "fsdp", model, *callbacks, tokenizer=tiny_tokenizer(), save_steps=3)).train()
    assert not (folder / "fsdp/checkpoint-6/config.json").exists()
    assert_same_tensors(weights(load(folder / "fsdp/exported")), gathered(model))

    model = with_lora(folder / "base")
    with_fsdp(make_trainer(folder / "lora", model, ExportCallback(), save_steps=6)).train()
    trained = with_lora(folder / "base")
    trained.load_state_dict(gathered(model))
    assert relative_error(logits(load(folder / "lora/checkpoint-6-exported")), logits(trained.eval())) < 1e-5


def test_two_processes_with_ddp_and_fsdp(tmp_path):
    save_tiny(tmp_path / "base", dtype=torch.float32)
    run_ranks(export_in_two_processes, tmp_path)
    packed = tmp_path / "fsdp/checkpoint-6-quantized"
    assert_packs(packed, tmp_path / "fsdp/exported", tmp_path / "expected")
    assert read_config(packed)["architectures"] == ["LlamaForCausalLM"]
    assert transformers.AutoTokenizer.from_pretrained(packed).encode("t5 t7") == [5, 7]
