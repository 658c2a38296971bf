"""Records gpu/deepspeed_variants.tar.xz with DeepSpeed's CPU accelerator.

    pip install torch==2.13.0 deepspeed==0.20.4 safetensors
    python -m tests.cases.make_deepspeed

Each variant has checkpoint/ as DeepSpeed left it and, where we can read it, expected.safetensors: the live engine's
own answer for every name in the state dict.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.pipe import PipelineModule
from deepspeed.runtime.sequence_parallel import parallel_state_sp
from deepspeed.utils import safe_get_full_fp32_param
from safetensors.torch import save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from tests.support.dtensor import run_ranks

WIDTH, TOKENS = 7, 11
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # a faster all-reduce that takes minutes to compile


class Awkward(nn.Module):
    """Sizes that divide by nothing, and every way to give a tensor a second name."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(TOKENS, WIDTH)
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.first = self.again = nn.Linear(WIDTH, WIDTH)
        self.recomputed = checkpoint_wrapper(nn.Linear(WIDTH, WIDTH))
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.head = nn.Linear(WIDTH, TOKENS, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("counts", torch.arange(3) + (1 << 40))
        self.register_buffer("nothing", torch.empty(0))

    def forward(self, tokens):
        hidden = self.recomputed(self.first(self.frozen(self.embedding(tokens))))
        return self.head(hidden * self.scale).float().square().mean()


def start(model, stage, *, bf16=True, mpu=None, **zero):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [[each for each in trained if (each.ndim > 1) == is_matrix] for is_matrix in (True, False)]
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": bf16},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000, **zero},
    }
    optimizer = torch.optim.AdamW([{"params": group} for group in groups if group], lr=0.01)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config, mpu=mpu)[0]


def train(folder, stage, *, exclude_frozen=False, sequence_parallel=False, **options):
    torch.manual_seed(0)
    model = Awkward()
    model.embedding.requires_grad_(not exclude_frozen)
    if sequence_parallel:
        deepspeed.init_distributed("gloo")
        parallel_state_sp.initialize_sequence_parallel(2)
    engine = start(model, stage, mpu=parallel_state_sp if sequence_parallel else None, **options)
    torch.manual_seed(dist.get_rank())
    for _ in range(2):
        engine.backward(engine(torch.randint(TOKENS, (1, 5))))
        engine.step()
    engine.save_checkpoint(folder / "checkpoint", exclude_frozen_parameters=exclude_frozen)

    expected = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if stage and tensor.requires_grad:
            expected[name] = safe_get_full_fp32_param(tensor).clone()
        elif not (exclude_frozen and isinstance(tensor, nn.Parameter)):
            with deepspeed.zero.GatheredParameters([tensor]):
                expected[name] = tensor.detach().clone()
    if dist.get_rank() == 0:
        save_file(expected, folder / "expected.safetensors")


def experts(folder):
    deepspeed.init_distributed("gloo")
    model = MoE(WIDTH, nn.Linear(WIDTH, WIDTH), num_experts=2, ep_size=2)
    start(model, 0, bf16=False).save_checkpoint(folder / "checkpoint")


def pipeline(folder):
    deepspeed.init_distributed("gloo")
    model = PipelineModule([nn.Linear(WIDTH, WIDTH) for _ in range(2)], num_stages=2, loss_fn=nn.MSELoss())
    start(model, 0, bf16=False).save_checkpoint(folder / "checkpoint")


class TensorParallelGroups:
    """The `mpu` of a run whose ranks all belong to one model."""

    def __init__(self):
        alone, _ = dist.new_subgroups(1)
        self.get_model_parallel_group = lambda: dist.group.WORLD
        self.get_model_parallel_rank, self.get_model_parallel_world_size = dist.get_rank, dist.get_world_size
        self.get_data_parallel_group = lambda: alone
        self.get_data_parallel_rank, self.get_data_parallel_world_size = lambda: 0, lambda: 1


def tensor_parallel(folder):
    start(nn.Linear(WIDTH, WIDTH), 1, mpu=TensorParallelGroups()).save_checkpoint(folder / "checkpoint")


def universal(source, folder):
    command = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal"]
    subprocess.run([*command, "--input_folder", source, "--output_folder", folder / "checkpoint/universal"], check=True)


VARIANTS = {
    "stage0": (2, lambda folder: train(folder, 0)),
    "stage1_w1": (1, lambda folder: train(folder, 1)),
    "stage2_w12": (12, lambda folder: train(folder, 2)),
    "stage2_fp32": (3, lambda folder: train(folder, 2, bf16=False)),
    "stage2_excluded": (2, lambda folder: train(folder, 2, exclude_frozen=True)),
    "stage3_w1": (1, lambda folder: train(folder, 3)),
    "stage3_w12": (12, lambda folder: train(folder, 3, sub_group_size=5)),
    "stage3_excluded": (2, lambda folder: train(folder, 3, exclude_frozen=True)),
    "stage3_ulysses": (4, lambda folder: train(folder, 3, sequence_parallel=True)),
    "stage3_hpz": (4, lambda folder: train(folder, 3, zero_hpz_partition_size=2)),
    "experts": (2, experts),
    "pipeline": (2, pipeline),
    "tensor_parallel": (2, tensor_parallel),
}


def without_script(entry):
    """DeepSpeed copies its own zero_to_fp32.py into every checkpoint."""
    return None if entry.name.endswith(".py") else entry


def main():
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        for name, (world, make) in VARIANTS.items():
            run_ranks(world, make, root / name)
        universal(root / "stage1_w1/checkpoint/global_step2", root / "universal")
        with tarfile.open(Path(__file__).parent / "gpu/deepspeed_variants.tar.xz", "w:xz") as archive:
            archive.add(root, ".", filter=without_script)


if __name__ == "__main__":
    main()
