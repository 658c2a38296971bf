"""Small sound checkpoints of every format, for the fuzzer to damage."""

import json
import shutil
import sys
import tarfile
from pathlib import Path

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from optimum_ckpt import export
from optimum_ckpt.core.dtypes import FLOAT32
from optimum_ckpt.core.tensors import Constant
from optimum_ckpt.formats.gguf_file import Encoded, GGMLQuantizationType, GGUFValue, GGUFValueType, gguf_bytes
from tests.support.dtensor import run_ranks, save_rank
from tests.support.llama_cpp import VOCABULARY, byte_level_tokenizer
from tests.support.models import save_tiny

CASES = Path(__file__).parent.parent / "cases"
RECORDED = {
    "neuron": "neuron/qwen3-tp4-gqa-fused-tied",
    "neuron-older": "neuron/legacy-llama-tp4-gqa-fused",
    "dcp": "gpu/dcp_fsdp1_llama_w2_torch24",
    "megatron": "gpu/megatron_llama_tp2",
    "zero2": "gpu/zero2_qwen2_aligned_w3",
    "zero3": "gpu/zero3_trainer_llama_tied_w3",
    "zero3-frozen": "gpu/zero3_lora_llama_w2",
    "sharded-tensor": "gpu/verl_fsdp1_llama_w2_torch24",
}


def build(seeds):
    for name, case in RECORDED.items():
        with tarfile.open(CASES / f"{case}.tar.xz") as archive:
            archive.extractall(seeds / "case", filter="data")
        (seeds / "case/checkpoint").rename(seeds / name)
        if name == "megatron":
            shutil.copy(seeds / "case/expected/config.json", seeds / name)
        shutil.rmtree(seeds / "case")
    run_ranks(2, _save_dtensors, seeds / "dtensor")

    state = {"model": {"a.weight": torch.ones(2, 3).t(), "a.bias": torch.nn.Parameter(torch.ones(3))}, "step": 3}
    for name in ("zip", "legacy", "gguf"):
        (seeds / name).mkdir()
    torch.save(state, seeds / "zip/last.pt")
    torch.save(state, seeds / "legacy/last.pt", _use_new_zipfile_serialization=False)
    metadata = {"general.alignment": GGUFValue(32, GGUFValueType.UINT32), "a": GGUFValue(["b"], GGUFValueType.ARRAY)}
    tensors = {"w": Encoded(GGMLQuantizationType.F32, Constant(FLOAT32, (1, 2), bytes(8)))}
    (seeds / "gguf/model.gguf").write_bytes(gguf_bytes(metadata, tensors).read().tobytes())

    for family in ("llama", "qwen3_moe"):
        step = seeds / family / "checkpoint-2"
        save_tiny(
            step, family, vocab_size=VOCABULARY, num_hidden_layers=1, intermediate_size=64, moe_intermediate_size=32
        )
        byte_level_tokenizer().save_pretrained(step)
        history = [{"step": 2, "loss": 1.5, "eval_loss": 2.0}]
        state = {"global_step": 2, "best_model_checkpoint": "run/checkpoint-2", "log_history": history}
        (step / "trainer_state.json").write_text(json.dumps(state))
    shutil.copytree(seeds / "llama", seeds / "own-code")  # whose sizes are not held against its tensors
    config = seeds / "own-code/checkpoint-2/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"auto_map": {"AutoConfig": "code.Config"}}))
    export(seeds / "llama", seeds / "release")
    export(seeds / "llama", seeds / "quantized", scheme="w4a16", group_size=32)


def _save_dtensors(folder):
    mesh = init_device_mesh("cpu", (2, 1))
    layouts = {"a.weight": [Shard(0), Shard(1)], "b.weight": [Replicate(), Shard(0)]}
    save_rank({name: distribute_tensor(torch.ones(3, 4), mesh, each) for name, each in layouts.items()}, folder)


if __name__ == "__main__":
    build(Path(sys.argv[1]))
