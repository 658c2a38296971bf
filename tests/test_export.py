import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

from optimum_ckpt import (
    CheckpointNotFoundError,
    DamagedCheckpointError,
    OptionError,
    OutputError,
    UnsupportedCheckpointError,
    export,
    inspect_checkpoint,
    verify,
)

from .support.models import TOKENS, load, logits, relative_error, save_tiny, tiny_model, tiny_tokenizer
from .support.outputs import assert_same_tensors, cli, edit_json, read_config, snapshot, tensors_in, truncate

EXAMPLE = Path(__file__).parent.parent / "examples/custom_model"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A real Trainer run with steps 4, 8 and 12, of which 8 scores best."""
    folder, scores = tmp_path_factory.mktemp("secret-project"), iter([0.2, 0.9, 0.5])
    examples = [{"input_ids": row, "labels": row} for row in TOKENS]
    arguments = transformers.TrainingArguments(
        str(folder),
        **dict.fromkeys(("save_steps", "eval_steps", "logging_steps"), 4),
        max_steps=12,
        learning_rate=0.0123,
        eval_strategy="steps",
        metric_for_best_model="score",
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
        hub_token="hf_secret",
    )
    transformers.Trainer(
        tiny_model(dtype=torch.float32, use_cache=False),
        arguments,
        train_dataset=examples,
        eval_dataset=examples,
        processing_class=tiny_tokenizer(),
        compute_metrics=lambda _: {"score": next(scores)},
    ).train()
    return folder


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    """A copy, so every test works on a run that has been moved."""
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(trained, tmp_path / "my run")


@pytest.mark.parametrize(("step", "number"), [("latest", 12), ("BEST", 8), (4, 4), ("000004", 4), ("checkpoint-4", 4)])
def test_a_trainer_run(run, tmp_path, step, number):
    result = export(run, step=step)
    assert (result.step, result.output) == (number, tmp_path / f"releases/my run/step_{number:06}")
    model = load(result.output)
    assert_same_tensors(model.state_dict(), tensors_in(run / f"checkpoint-{number}"))
    assert model.config.use_cache
    assert model.generation_config.use_cache is not False
    assert transformers.AutoTokenizer.from_pretrained(result.output)("t5 t9").input_ids == [5, 9]
    assert set(result.files) - {"special_tokens_map.json"} == {
        *("README.md", "manifest.json", "model.safetensors", "config.json"),
        *("generation_config.json", "tokenizer.json", "tokenizer_config.json"),
    }


def test_one_checkpoint_as_run(run, tmp_path):
    assert export(run / "checkpoint-8").output == tmp_path / "releases/my run/step_000008"
    with pytest.raises(OptionError, match="is one checkpoint"):
        export(run / "checkpoint-8", step=4)
    with pytest.raises(OutputError, match="Give another OUTPUT"):
        export(run, run / "checkpoint-12", format="pytorch")


def test_best_in_a_state_that_has_only_the_path(run):
    edit_json(run / "checkpoint-12/trainer_state.json", best_global_step=None)
    assert export(run, step="best").step == 8
    edit_json(run / "checkpoint-12/trainer_state.json", best_model_checkpoint=None)
    with pytest.raises(OptionError, match="names a best step"):
        export(run, step="best")


@pytest.mark.parametrize(
    "damage",
    [
        lambda step: truncate(step / "model.safetensors"),
        lambda step: truncate(step / "trainer_state.json"),
        lambda step: (step / "trainer_state.json").unlink(),
        lambda step: [path.unlink() for path in list(step.iterdir())],
    ],
)
def test_latest_skips_a_half_written_step_and_says_so(run, damage):
    damage(run / "checkpoint-12")
    result = export(run)
    assert result.step == 8
    assert result.notes[0].startswith("Skipped checkpoint-12")
    assert [(step.step, step.complete, step.best) for step in inspect_checkpoint(run).steps] == [
        (4, True, False),
        (8, True, True),
        (12, False, False),
    ]


def test_a_step_that_was_asked_for_is_never_swapped(run):
    truncate(run / "checkpoint-8/model.safetensors")
    with pytest.raises(DamagedCheckpointError, match="cut short"):
        export(run, step="best")
    with pytest.raises(CheckpointNotFoundError, match="Its steps are 4, 8, 12"):
        export(run, step=5)


@pytest.mark.parametrize(
    "pattern",
    [
        "checkpoint-{}",
        "checkpoint_{:06}",
        "global_step{}",
        "global_step_{}",
        "iter_{:07}",
        "step_{}",
        "Step-{}",
        "{:06}",
        "checkpoints/step_{}",
    ],
)
def test_step_names_are_ordered_by_number(tmp_path, pattern):
    for number in (90, 500):
        save_tiny(tmp_path / "run" / pattern.format(number), seed=number)
    for other in ("checkpoint-900-quantized", "tmp-checkpoint-901", "logs"):
        save_tiny((tmp_path / "run" / pattern).parent / other)
    export(tmp_path / "run", (tmp_path / "run" / pattern).parent / "step_000999", step=90)
    result = export(tmp_path / "run", tmp_path / "out")
    assert result.step == 500
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "run" / pattern.format(500)))


def test_lightning_steps_with_the_config_beside_them(tmp_path):
    for number in (90, 500):
        model = tiny_model(seed=number)
        model.config.save_pretrained(tmp_path / "run")
        state = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
        torch.save(
            {"state_dict": state, "pytorch-lightning_version": "2"}, tmp_path / f"run/epoch=3-step={number}.ckpt"
        )
    assert_same_tensors(load(export(tmp_path / "run", tmp_path / "out")).state_dict(), model.state_dict())


def test_the_runs_own_final_model(run):
    final = save_tiny(run, seed=5)
    assert "--step final" in " ".join(export(run).notes)
    assert_same_tensors(tensors_in(export(run, "final", step="final").output), final.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_average(run, dtype):
    steps = [tensors_in(run / f"checkpoint-{number}") for number in (4, 8, 12)]
    result = export(run, average_last=3, dtype=dtype)
    assert (result.averaged_steps, result.metrics) == ([4, 8, 12], {})
    assert_same_tensors(
        load(result).state_dict(), {name: (sum(s[name] for s in steps) / 3).to(dtype) for name in steps[0]}
    )
    assert export(run, step="best", average_last=2).averaged_steps == [4, 8]


def test_average_accumulates_in_float32_and_keeps_the_last_integers(tmp_path):
    for number, value in enumerate([256.0, 1.0, 1.0, 2.0]):
        (tmp_path / f"run/{number}").mkdir(parents=True)
        save_file(
            {"w": torch.tensor([value]).bfloat16(), "n": torch.tensor(number)},
            tmp_path / f"run/{number}/model.safetensors",
        )
    export(tmp_path / "run", tmp_path / "out", average_last=4)
    assert_same_tensors(tensors_in(tmp_path / "out"), {"w": torch.tensor([65.0]).bfloat16(), "n": torch.tensor(3)})


def test_average_refuses_too_few_or_different_steps(run):
    with pytest.raises(OptionError, match="than the 3 complete"):
        export(run, average_last=4)
    save_tiny(run / "checkpoint-4", intermediate_size=40)
    with pytest.raises(UnsupportedCheckpointError, match=r"disagree about model\.layers\.0\.mlp"):
        export(run, average_last=3)


def test_a_neuron_run(case, tmp_path):
    folder = case("neuron/legacy-llama-tp8-gqa")
    for number in (10, 20):
        shutil.copytree(folder / "checkpoint", tmp_path / f"run/checkpoint-{number}")
    (tmp_path / "run/checkpoint-20/shards/done").unlink()
    result = export(tmp_path / "run", tmp_path / "out")
    assert (result.step, result.dtype) == (10, "bfloat16")  # the training dtype, though the shards are float32
    assert_same_tensors(load(result).state_dict(), tensors_in(folder / "expected"))


def test_a_deepspeed_run(case, tmp_path):
    folder = case("gpu/zero3_trainer_llama_tied_w3")
    shutil.copytree(folder / "checkpoint", tmp_path / "run/checkpoint-2")
    dtype = transformers.AutoConfig.from_pretrained(folder / "checkpoint").dtype
    for name, source in {"whole": tmp_path / "run", "one": folder / "checkpoint"}.items():
        assert export(source, tmp_path / name).step == 2
        assert_same_tensors(
            tensors_in(tmp_path / name), {n: t.to(dtype) for n, t in tensors_in(folder / "expected").items()}
        )
        assert load(tmp_path / name).dtype == dtype == torch.bfloat16


def test_deepspeeds_latest_tag_need_not_be_a_step_name(case, tmp_path):
    folder = case("gpu/zero1_gpt2_tied_frozen_w2")
    (folder / "checkpoint/global_step2").rename(folder / "checkpoint/final")
    (folder / "checkpoint/latest").write_text("final")
    assert export(folder / "checkpoint", tmp_path / "out", config=folder / "expected").step == 2


def test_lora_is_merged_unless_told_otherwise(case, tmp_path):
    folder = case("neuron/lora-llama-tp2")
    expected = logits(peft.PeftModel.from_pretrained(load(folder / "base"), folder / "expected"))
    merged = export(folder / "checkpoint", tmp_path / "merged")
    assert f"Merged the adapter into {folder / 'base'} (from adapter_config.json)." in merged.notes
    assert relative_error(logits(load(merged)), expected) < relative_error(logits(load(folder / "base")), expected) / 4

    export(folder / "checkpoint", tmp_path / "adapter", merge_lora=False, base_model=folder / "base")
    assert torch.equal(
        logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype="auto")), expected
    )
    for name in ("merged", "adapter"):
        assert str(tmp_path) not in "".join(
            (tmp_path / name / file).read_text() for file in ("README.md", "manifest.json")
        )


def test_a_scheme_in_the_same_pass(run):
    result = export(run, scheme="bitnet")
    assert type(load(result).model.layers[0].mlp.up_proj).__name__ == "BitLinear"
    assert "| Quantization | bitnet |" in (result.output / "README.md").read_text()


def test_card_and_manifest(run, trained):
    edit_json(run / "checkpoint-8/config.json", _name_or_path=str(trained))
    (run / "README.md").write_text("---\ntags:\n- generated_from_trainer\n---\nlearning_rate: 0.0123")
    release = export(run, step="best").output
    card = huggingface_hub.ModelCard.load(release / "README.md")
    assert card.data.library_name == "transformers"
    assert "| Training step | 8 |" in card.text
    assert "| eval_score | 0.9 |" in card.text
    assert "AutoModelForCausalLM.from_pretrained" in card.text

    files = snapshot(release)
    assert read_config(release, "manifest.json")["files"] == {
        name: {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        for name, content in files.items()
        if name != "manifest.json"
    }
    for secret in ("secret", "0.0123", str(run.parent)):
        assert not any(secret.encode() in files[name] for name in ("README.md", "manifest.json", "config.json"))


def test_the_base_model_is_named_where_it_is_a_hub_id(run):
    edit_json(run / "checkpoint-12/config.json", _name_or_path="some-lab/base-1b")
    assert huggingface_hub.ModelCard.load(export(run).output / "README.md").data.base_model == "some-lab/base-1b"


def test_users_text_stays_text_in_the_card(run):
    edit_json(run / "checkpoint-12/trainer_state.json", log_history=[{"step": 12, "eval_<img src=x>|[a](b)\n# c": 1}])
    card = (export(run.rename(run.with_name("<script>`x`"))).output / "README.md").read_text()
    assert not any(markup in card for markup in ("<img", "<script", "[a]", "\n# c", "`x`", ">|"))


def test_a_card_that_the_user_wrote_or_edited_is_kept(run):
    (run / "README.md").write_text("private notes")
    card = export(run, "out", step=4).output / "README.md"
    export(run, "out", step=8, overwrite=True)
    assert "| Training step | 8 |" in card.read_text()

    card.write_text(edited := card.read_text() + "My words.")
    assert verify("out").ok
    for _ in range(2):
        export(run, "out", overwrite=True)
        assert card.read_text() == edited

    (run / "checkpoint-4/README.md").write_text("My card.")
    assert (export(run, step=4).output / "README.md").read_text() == "My card."


def test_recipe_with_overrides_and_interpolation(run, tmp_path):
    recipe = "run: my run\r\nstep: 000010 # padded\r\nDtype: fp16\r\noutput: out/${dtype}-é\r\nmax-shard-size: 30KB\r\n"
    (tmp_path / "export.yaml").write_text(recipe, "utf-8-sig", newline="")
    with pytest.raises(CheckpointNotFoundError, match="has no step 10"):
        export(recipe="export.yaml")
    done = cli("ckpt", "export", "step=4", "--recipe", "export.yaml", "dtype=bf16", "--step", "8", "workers=1")
    assert done.returncode == 0, done.stderr
    expected = {name: tensor.bfloat16() for name, tensor in tensors_in(run / "checkpoint-8").items()}
    assert_same_tensors(load(tmp_path / "out/bf16-é").state_dict(), expected)
    assert (tmp_path / "out/bf16-é/model.safetensors.index.json").exists()


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("shceme: fp8", "Did you mean 'scheme'"),
        ("experiment: {parnet: a}", "Did you mean 'experiment.parent'"),
        ("experiment: {parent: ../a}", "inside RUN"),
        ("public: 'false'", "true or false"),
        ("dtype: ${absent}", "absent"),
        ("dtype: [", "Cannot read"),
        ("- dtype", "must map options"),
        ("step: soon", "--step must be"),
        ("model: {width: 3}", "a config of its own"),
        ("[" * 5000, "Cannot read"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_recipe(run, recipe, message):
    Path("export.yaml").write_text(recipe)
    with pytest.raises(OptionError, match=message):
        export(run, recipe="export.yaml")


def test_the_custom_model_example(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(EXAMPLE, tmp_path / "example"))
    subprocess.run([sys.executable, "train.py"], check=True)
    result = export(recipe="export.yaml", max_shard_size="1KB")
    assert result.output == Path("releases/pointmap/width16/step_000020").absolute()
    assert read_config(result.output) == {"patch_size": 4, "width": 16, "depth": 2}
    assert "from reconstruction import PointMapModel" in (result.output / "README.md").read_text()
    model = sys.modules["reconstruction"].PointMapModel.from_pretrained(result.output, strict=True)
    assert_same_tensors(model.state_dict(), tensors_in(Path("runs/pointmap/width16/000020")))

    for word, message in {
        "depth=3": "Missing: blocks.2",
        "depth=1": "Not in the class: blocks.1",
        "patch_size=2": "another shape: patches",
    }.items():
        with pytest.raises(DamagedCheckpointError, match=message):
            export(recipe="export.yaml", overrides=[f"model.{word}"], overwrite=True)
    with pytest.raises(OptionError, match="Cannot import"):
        export(recipe="export.yaml", model_class="reconstruction:Absent")
