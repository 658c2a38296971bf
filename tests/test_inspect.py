import json

import pytest
import torch
from safetensors.torch import save_file

from optimum_ckpt import inspect_checkpoint, quantize
from optimum_ckpt.core.files import Stored

from .support.models import save_tiny
from .support.outputs import cli, tensors_in


@pytest.fixture
def no_weights_are_read(monkeypatch):
    def read_only_json(tensor, box, out, read_into=Stored.read_into):
        if tensor.storage.file.path.suffix != ".json":
            pytest.fail(f"weights were read from {tensor.storage.file.path}")
        read_into(tensor, box, out)

    monkeypatch.setattr(Stored, "read_into", read_only_json)


@pytest.mark.parametrize(
    ("name", "format", "parallelism"),
    [
        ("neuron/llama-tp2-pp2-xser-tied", "neuron", {"tp": 2, "pp": 2}),
        ("gpu/zero3_trainer_llama_tied_w3", "deepspeed", {"ranks": 3, "stage": 3}),
    ],
)
def test_shards(case, no_weights_are_read, name, format, parallelism):
    folder = case(name)
    result, expected = inspect_checkpoint(folder / "checkpoint", tensors=True), tensors_in(folder / "expected")
    assert (result.format, result.parallelism, result.architecture) == (format, parallelism, "LlamaForCausalLM")
    assert result.step == json.loads((folder / "checkpoint/trainer_state.json").read_text())["global_step"]
    assert result.complete
    assert result.parameters == sum(tensor.numel() for tensor in expected.values())
    assert result.bytes == sum(tensor.nbytes for tensor in expected.values())
    assert {t.name: t.shape for t in result.tensors} == {name: list(t.shape) for name, t in expected.items()}


def test_an_adapter_whose_alpha_was_not_saved(case, no_weights_are_read):
    (adapter,) = inspect_checkpoint(case("gpu/zero3_lora_llama_w2") / "checkpoint").adapters
    assert (adapter.name, adapter.method, adapter.rank, adapter.alpha) == ("default", "LORA", 3, None)


def test_a_packed_model_counts_its_real_parameters(tmp_path):
    model = save_tiny(tmp_path / "source")
    result = inspect_checkpoint(quantize(tmp_path / "source", scheme="bitnet"))
    assert (result.quantization, result.parameters) == ("bitnet", model.num_parameters())
    assert result.dtypes.keys() == {"uint8", "bfloat16"}


def test_damage_is_part_of_the_answer(case):
    checkpoint = case("neuron/llama-tp2-plain") / "checkpoint"
    (checkpoint / "shards/model/dp_rank_00_tp_rank_01_pp_rank_00.pt").unlink()
    result = json.loads(cli("ckpt", "inspect", checkpoint, "--json").stdout)
    assert (result["format"], result["complete"]) == ("neuron", False)
    assert "tp_rank_01" in result["problems"][0]


def test_the_table_of_a_run(tmp_path):
    for number, loss in ((5, 1.5), (10, 1.25)):
        save_tiny(tmp_path / f"checkpoint-{number}")
        state = {"best_global_step": 5, "log_history": [{"step": number, "eval_loss": loss, "eval_runtime": 3}]}
        (tmp_path / f"checkpoint-{number}/trainer_state.json").write_text(json.dumps(state))
    lines = [" ".join(line.split()) for line in cli("ckpt", "inspect", tmp_path).stdout.splitlines()]
    assert lines[:3] == [
        "Step Name eval_loss State",
        "5 checkpoint-5 1.5 complete, best",
        "10 checkpoint-10 1.25 complete",
    ]
    assert {"Format huggingface", "Step 10", "Dtypes bfloat16 (100.0%)", "Complete yes"} <= set(lines)


def test_a_tensors_name_stays_text(tmp_path):
    save_file({"[bold]a\x1b[2J\n": torch.zeros(1)}, tmp_path / "model.safetensors")
    printed = cli("ckpt", "inspect", tmp_path, "--tensors").stdout
    assert r"[bold]a\x1b[2J\n" in printed
    assert "\x1b" not in printed
