"""Tiny runs of the real Trainer, in this process or in several."""

import os
import subprocess
import sys
from pathlib import Path

import accelerate
import torch
import transformers

from .models import SIZES

ROOT = Path(__file__).parents[2]
TEXTS = torch.randint(3, SIZES["vocab_size"], (64, 8), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in TEXTS]
ARGUMENTS = {
    "max_steps": 6,
    "per_device_train_batch_size": 2,
    "learning_rate": 1e-2,
    "save_strategy": "no",
    "logging_strategy": "no",
    "use_cpu": True,
    "disable_tqdm": True,
    "report_to": [],
}


def make_trainer(folder, model, *callbacks, tokenizer=None, kind=transformers.Trainer, metrics=None, **arguments):
    saving = {"save_strategy": "steps"} if "save_steps" in arguments else {}
    args = transformers.TrainingArguments(str(folder), **(ARGUMENTS | saving | arguments))
    parts = {"train_dataset": DATA, "eval_dataset": DATA[:2], "processing_class": tokenizer, "compute_metrics": metrics}
    return kind(model, args, transformers.default_data_collator, callbacks=list(callbacks), **parts)


def with_fsdp(trainer):
    """FSDP2 with sharded saves. It runs on the CPU too, but accelerate only selects it on accelerators."""
    state, trainer.is_fsdp_enabled = trainer.accelerator.state, True
    state.distributed_type = accelerate.DistributedType.FSDP
    state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, state_dict_type="SHARDED_STATE_DICT", auto_wrap_policy="transformer_based_wrap"
    )
    return trainer


def on(**events):
    """A callback from functions such as `step_end=lambda state, **others: ...`."""

    def method(function):
        def call(self, args, state, control, **others):
            function(state=state, control=control, **others)

        return call

    return type("Probe", (transformers.TrainerCallback,), {f"on_{name}": method(f) for name, f in events.items()})()


def weights(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def run_ranks(function, folder, count=2):
    """Calls `function(folder)` in `count` processes, joined by gloo on loopback."""
    code = f"import {__name__} as s, {function.__module__} as m; s.as_rank(m.{function.__name__}, {str(folder)!r})"
    shared = {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1"}
    shared["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    processes = []
    try:
        for rank in range(count):
            variables = {name: str(value) for name, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            processes.append(subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, env=os.environ | variables))
        assert [process.wait(timeout=600) for process in processes] == [0] * count
    finally:
        for process in processes:
            process.kill()


def as_rank(function, folder):
    # A file, because torch's TCP store listens on every interface.
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/rendezvous", rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"])
    )
    # To resume, transformers 4 maps the optimizer to "cpu:0", which torch does not know.
    torch.serialization.register_package(5, lambda _: None, lambda data, place: data if place == "cpu:0" else None)
    function(Path(folder))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
