import dataclasses
import importlib.util
import os
import pickle
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.trainer_pt_utils import AcceleratorConfig

from optimum_ckpt import (
    CheckpointNotFoundError,
    DamagedCheckpointError,
    HuggingFaceCheckpoint,
    OptionError,
    OutputError,
)

from .support.models import load, logits, relative_error, save_tiny, tiny_model, tiny_tokenizer
from .support.outputs import assert_same_tensors, snapshot, tensors_in
from .support.ray_train import reported_checkpoints
from .support.training import make_trainer, weights

needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")


class Plain(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(6, width), nn.BatchNorm1d(width), nn.Linear(width, 6)
        self.head.weight = self.embed.weight
        self.strided = nn.Parameter(torch.randn(3, width).t())


class Trap:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_transformers_model_comes_back_by_class_and_by_instance(tmp_path):
    model = tiny_model(tie_word_embeddings=True)
    checkpoint = HuggingFaceCheckpoint.from_model(nn.DataParallel(model), tiny_tokenizer(), path=tmp_path)
    checkpoint = pickle.loads(pickle.dumps(checkpoint))
    instance = tiny_model(seed=1, tie_word_embeddings=True)
    assert checkpoint.get_model(instance) is instance
    for loaded in (instance, load(tmp_path), checkpoint.get_model(transformers.LlamaForCausalLM, dtype="auto")):
        assert_same_tensors(weights(loaded), weights(model))
    assert checkpoint.get_model(AutoModelForCausalLM, dtype=torch.float16).dtype == torch.float16
    assert checkpoint.get_tokenizer().encode("t5 t7") == [5, 7]
    assert checkpoint.get_tokenizer(transformers.PreTrainedTokenizerFast, padding_side="left").padding_side == "left"
    assert checkpoint.get_training_arguments() is None
    assert checkpoint.get_preprocessor() is None


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_neox", "gpt2"])
def test_an_instance_loads_where_its_names_differ_from_the_saved_ones(tmp_path, family):
    model = tiny_model(family)
    loaded = HuggingFaceCheckpoint.from_model(model, path=tmp_path).get_model(tiny_model(family, seed=1))
    assert_same_tensors(weights(loaded), weights(model))


def test_a_plain_module_keeps_its_ties_and_buffers(tmp_path):
    model = Plain(width=5)
    model.norm(torch.randn(4, 5))
    checkpoint = HuggingFaceCheckpoint.from_model(model, path=tmp_path / "new")
    for loaded in (checkpoint.get_model(Plain(5)), checkpoint.get_model(Plain, width=5)):
        assert_same_tensors(loaded.state_dict(), model.state_dict())
        assert loaded.head.weight is loaded.embed.weight
    with pytest.raises(OptionError, match="of another shape"):
        checkpoint.get_model(Plain())
    with pytest.raises(CheckpointNotFoundError, match="no tokenizer"):
        checkpoint.get_tokenizer()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_hidden_layers": 3}, "missing: model.layers.2"),
        ({"num_hidden_layers": 1}, "unexpected: model.layers.1"),
        ({"intermediate_size": 64}, "of another shape: model.layers.0.mlp"),
        ({"tie_word_embeddings": True}, "tied in the model only: lm_head"),
    ],
    ids=str,
)
def test_an_instance_that_does_not_fit_is_refused_and_left_alone(tmp_path, settings, message):
    checkpoint, other = HuggingFaceCheckpoint.from_model(tiny_model(), path=tmp_path), tiny_model(seed=1, **settings)
    before = weights(other)
    with pytest.raises(OptionError, match=message):
        checkpoint.get_model(other)
    assert_same_tensors(weights(other), before)


@pytest.mark.parametrize(
    "name", ["neuron/llama-tp2-pp2-xser-tied", "gpu/dcp_fsdp1_llama_w2_torch24", "gpu/zero3_trainer_llama_tied_w3"]
)
def test_models_come_straight_from_shards(case, name):
    folder = case(name)
    expected, before = load(folder / "expected"), snapshot(folder)
    checkpoint = HuggingFaceCheckpoint.from_directory(folder / "checkpoint")
    instance = AutoModelForCausalLM.from_config(expected.config, dtype=expected.dtype)
    by_class = checkpoint.get_model(AutoModelForCausalLM, config=folder / "expected", dtype="auto")
    for loaded in (checkpoint.get_model(instance), by_class):
        assert_same_tensors(weights(loaded), weights(expected))
    assert snapshot(folder) == before


def test_the_config_option_supplies_what_shards_lack(case):
    folder = case("gpu/dcp_fsdp1_llama_w2_torch24")
    with pytest.raises(OptionError, match="has no config"):
        HuggingFaceCheckpoint.from_directory(folder / "checkpoint").get_model(AutoModelForCausalLM)
    tiny_tokenizer().save_pretrained(folder / "expected")
    checkpoint = HuggingFaceCheckpoint.from_directory(folder / "checkpoint", config=folder / "expected")
    assert checkpoint.get_tokenizer().encode("t5") == [5]
    assert torch.equal(logits(checkpoint.get_model(AutoModelForCausalLM)), logits(load(folder / "expected")))


def test_names_left_by_compilation_do_not_give_a_random_model(tmp_path):
    model = tiny_model()
    model.config.save_pretrained(tmp_path)
    torch.save({f"_orig_mod.{name}": value for name, value in weights(model).items()}, tmp_path / "pytorch_model.bin")
    loaded = HuggingFaceCheckpoint.from_directory(tmp_path).get_model(AutoModelForCausalLM, dtype="auto")
    assert_same_tensors(weights(loaded), weights(model))


def test_an_adapter_loads_onto_its_base_or_merged(tmp_path):
    def adapted(alpha=4):
        return peft.get_peft_model(load(tmp_path / "base"), peft.LoraConfig(lora_alpha=alpha, init_lora_weights=False))

    save_tiny(tmp_path / "base", dtype=torch.float32)
    model = adapted().eval()
    checkpoint = HuggingFaceCheckpoint.from_model(model, path=tmp_path / "adapter")
    merged = HuggingFaceCheckpoint.from_directory(checkpoint.path, merge_lora=True)
    for loaded in (
        checkpoint.get_model(adapted()),
        checkpoint.get_model(AutoModelForCausalLM),
        merged.get_model(AutoModelForCausalLM),
        merged.get_model(tiny_model(dtype=torch.float32, seed=1)),
    ):
        assert relative_error(logits(loaded.eval()), logits(model)) < 1e-5
    with pytest.raises(OptionError, match="lora_alpha is 5"):
        checkpoint.get_model(adapted(alpha=5))
    with pytest.raises(OptionError, match="merge_lora=True"):
        checkpoint.get_model(tiny_model())


def test_training_arguments_equal_the_saved_ones_and_can_train(tmp_path):
    settings = {"lr_scheduler_type": "cosine", "accelerator_config": {"even_batches": False}, "save_steps": 6}
    trainer = make_trainer(tmp_path, tiny_model(dtype=torch.float32), **settings)
    trainer.train()
    arguments = HuggingFaceCheckpoint.from_directory(tmp_path / "checkpoint-6").get_training_arguments()
    assert type(arguments) is transformers.TrainingArguments
    assert arguments.device == trainer.args.device
    assert arguments.to_dict() | {"local_rank": 0} == trainer.args.to_dict() | {"local_rank": 0}
    assert arguments.lr_scheduler_type is transformers.SchedulerType.COSINE

    again = transformers.Trainer(tiny_model(dtype=torch.float32), arguments, train_dataset=trainer.train_dataset)
    again.train()
    assert_same_tensors(weights(again.model), weights(trainer.model))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("neuron/llama-tp2-plain", {"tensor_parallel_size": 2, "save_only_model": True, "max_steps": 1}),
        ("neuron/legacy-llama-tp8-gqa", {"tensor_parallel_size": 8, "bf16": True}),
        ("gpu/zero3_trainer_llama_tied_w3", {"learning_rate": 0.01, "bf16": True, "weight_decay": 0.1}),
    ],
)
def test_training_arguments_from_other_hardware(case, name, expected):
    arguments = HuggingFaceCheckpoint.from_directory(case(name) / "checkpoint").get_training_arguments()
    assert {key: getattr(arguments, key) for key in expected} == expected
    assert '"save_strategy": "steps"' in arguments.to_json_string()
    here = dataclasses.replace(arguments, use_cpu=True, bf16=False, deepspeed=None)
    assert (here.device.type, here.max_steps) == ("cpu", arguments.max_steps)


def test_training_arguments_run_nothing_and_forget_the_gpu(tmp_path, caplog):
    saved = transformers.Seq2SeqTrainingArguments("run", predict_with_generate=True, use_cpu=True, report_to=[])
    vars(saved).update(run_name=Trap(tmp_path / "ran"), to_dict=1, data=Path("a/b"), tf32=True)
    vars(saved).update(_setup_devices=torch.device("cuda", 3), _n_gpu=8, model_init_kwargs={"dtype": torch.bfloat16})
    torch.save(saved, tmp_path / "training_args.bin")

    arguments = HuggingFaceCheckpoint.from_directory(tmp_path).get_training_arguments()
    assert not (tmp_path / "ran").exists()
    assert "`run_name`" in caplog.text
    assert type(arguments) is transformers.Seq2SeqTrainingArguments
    assert (arguments.run_name, arguments.data, arguments.to_dict()["tf32"]) == (None, "a/b", True)
    assert arguments.model_init_kwargs == {"dtype": torch.bfloat16}
    assert (arguments.device.type, arguments.n_gpu) == ("cpu", 0)

    for _ in range(60):
        saved.data = AcceleratorConfig(split_batches=saved.data, even_batches=saved.data)
    torch.save(saved, tmp_path / "training_args.bin")
    repeated = HuggingFaceCheckpoint.from_directory(tmp_path).get_training_arguments().data
    is_built_once = repeated.split_batches is repeated.even_batches
    assert is_built_once

    torch.save(Trap(tmp_path / "ran"), tmp_path / "training_args.bin")
    with pytest.raises(DamagedCheckpointError, match="mkdir, which was not run"):
        HuggingFaceCheckpoint.from_directory(tmp_path).get_training_arguments()


def test_a_pickled_preprocessor_loads_only_when_trusted(tmp_path):
    checkpoint = HuggingFaceCheckpoint.from_model(Plain(), path=tmp_path / "a", preprocessor=Trap(tmp_path / "ran"))
    with pytest.raises(OptionError, match="trusted=True"):
        checkpoint.get_preprocessor()
    assert not (tmp_path / "ran").exists()
    checkpoint = HuggingFaceCheckpoint.from_model(Plain(), path=tmp_path / "b", preprocessor={"mean": 3})
    assert checkpoint.get_preprocessor(trusted=True) == {"mean": 3}


def test_hugging_face_preprocessors_use_their_own_files(tmp_path):
    (tmp_path / "vocab.json").write_text('{"<pad>": 0, "<unk>": 1, "<s>": 2, "</s>": 3, "|": 4, "a": 5}')
    letters = transformers.Wav2Vec2CTCTokenizer(str(tmp_path / "vocab.json"))
    extractor = transformers.Wav2Vec2FeatureExtractor(sampling_rate=8000)
    for name, preprocessor in {
        "extractor": extractor,
        "processor": transformers.Wav2Vec2Processor(extractor, letters),
        "tokenizer": letters,
    }.items():
        path = tmp_path / name
        checkpoint = HuggingFaceCheckpoint.from_model(
            tiny_model(), tiny_tokenizer(), path=path, preprocessor=preprocessor
        )
        loaded = checkpoint.get_preprocessor()
        assert type(loaded) is type(preprocessor)
        assert name == "tokenizer" or getattr(loaded, "feature_extractor", loaded).sampling_rate == 8000
        assert name == "extractor" or getattr(loaded, "tokenizer", loaded).encode("a") == [5]
        assert checkpoint.get_tokenizer().encode("t7") == [7]
        assert not list(path.rglob("*.pkl"))


def test_from_model_writes_everything_or_nothing(tmp_path):
    with pytest.raises(OptionError, match="cannot be pickled"):
        HuggingFaceCheckpoint.from_model(Plain(), path=tmp_path, preprocessor=lambda text: text)
    assert not snapshot(tmp_path)
    HuggingFaceCheckpoint.from_model(Plain(), path=tmp_path)
    with pytest.raises(OutputError, match="not an empty folder"):
        HuggingFaceCheckpoint.from_model(Plain(), path=tmp_path)


def test_directories_and_conversions(tmp_path, case):
    folder = case("neuron/llama-tp2-plain")
    checkpoint = HuggingFaceCheckpoint.from_directory(folder / "checkpoint")
    with checkpoint.as_directory() as own:
        assert snapshot(Path(checkpoint.to_directory(tmp_path / "copy"))) == snapshot(Path(own))
    with pytest.raises(OutputError, match="inside the checkpoint"):
        checkpoint.to_directory(folder / "checkpoint/copy")
    for result in (checkpoint.consolidate(tmp_path / "whole"), checkpoint.export(tmp_path / "release")):
        assert_same_tensors(tensors_in(result.output), tensors_in(folder / "expected"))
    packed = HuggingFaceCheckpoint.from_directory(checkpoint.quantize(scheme="bitnet"))
    assert packed.get_model(AutoModelForCausalLM).model.layers[0].mlp.up_proj.weight.dtype == torch.uint8


def test_bad_arguments(tmp_path):
    checkpoint = HuggingFaceCheckpoint.from_model(Plain(), path=tmp_path)
    with pytest.raises(CheckpointNotFoundError):
        HuggingFaceCheckpoint.from_directory(tmp_path / "absent")
    with pytest.raises(OptionError, match="Did you mean 'config'"):
        HuggingFaceCheckpoint.from_directory(tmp_path, confg="a")
    with pytest.raises(OptionError, match="not a local folder"):
        HuggingFaceCheckpoint.from_directory("memory://bucket/step")
    with pytest.raises(OptionError, match="model or its class"):
        checkpoint.get_model("llama")
    with pytest.raises(OptionError, match="already built"):
        checkpoint.get_model(Plain(), width=4)
    with pytest.raises(OptionError, match="meta device"):
        checkpoint.get_model(Plain().to("meta"))


@needs_ray
def test_a_remote_ray_checkpoint_is_downloaded_for_as_long_as_the_object_lives(tmp_path):
    import pyarrow.fs
    from ray.train import Checkpoint

    model = save_tiny(tmp_path / "bucket/step")
    remote = Checkpoint("step", pyarrow.fs.SubTreeFileSystem(str(tmp_path / "bucket"), pyarrow.fs.LocalFileSystem()))
    checkpoint = HuggingFaceCheckpoint.from_checkpoint(remote)
    assert checkpoint.to_ray() is remote
    assert_same_tensors(weights(checkpoint.get_model(tiny_model(seed=1))), weights(model))
    with pytest.raises(OptionError, match="give an `output`"):
        checkpoint.consolidate()
    download, checkpoint = checkpoint.path, pickle.loads(pickle.dumps(checkpoint))
    assert not download.exists()
    assert (checkpoint.path / "config.json").exists()


@needs_ray
def test_checkpoints_pass_through_a_ray_train_run(tmp_path):
    trainers, ours = map(HuggingFaceCheckpoint.from_checkpoint, reported_checkpoints(tmp_path))
    for checkpoint in (trainers, ours):
        assert tmp_path / "storage" in checkpoint.path.parents
        assert_same_tensors(weights(checkpoint.get_model(AutoModelForCausalLM)), tensors_in(tmp_path / "final"))
    assert trainers.get_training_arguments().max_steps == 6
    assert trainers.get_tokenizer().encode("t5") == [5]
    assert ours.get_preprocessor(trusted=True) == {"mean": 3}
