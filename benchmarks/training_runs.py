"""The Trainer runs that benchmarks/training.py compares."""

import resource
import shutil
import tempfile
from pathlib import Path
from statistics import mean, median
from time import perf_counter
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, Trainer, TrainerCallback, TrainingArguments

SAVES = 4  # the first is a warm-up
QUIET_STEPS = 3


def train(model: Any, callbacks: list[Any], work: str, tokens: int, tokenizer: Any = None, **arguments: Any) -> None:
    rows = torch.randint(model.config.vocab_size, (64, tokens), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row} for row in rows]
    with tempfile.TemporaryDirectory(dir=work) as folder:
        quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "report_to": []}
        args = TrainingArguments(folder, per_device_train_batch_size=1, use_cpu=True, **quiet, **arguments)
        collate = torch.utils.data.default_collate
        Trainer(model, args, collate, data, processing_class=tokenizer, callbacks=callbacks).train()


class Onebitllms(TrainerCallback):
    def __init__(self) -> None:
        from onebitllms import quantize_to_1bit

        self.quantize, self.exports = quantize_to_1bit, []

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        folder = f"{args.output_dir}/checkpoint-{state.global_step}"
        self.quantize(folder, f"{folder}-quantized")
        self.exports.append(folder)


class SaveTimer(TrainerCallback):
    """Stands in for `packer`, and times its hooks. Saves again a few steps after each export, as in a long run."""

    def __init__(self, packer: Any) -> None:
        self.packer = packer
        self.saves: list[dict[str, float]] = []
        self.quiet_steps: list[float] = []

    def on_train_begin(self, *arguments: Any, **kwargs: Any) -> None:
        self.packer.on_train_begin(*arguments, **kwargs)

    def on_train_end(self, *arguments: Any, **kwargs: Any) -> None:
        self.packer.on_train_end(*arguments, **kwargs)

    def on_step_begin(self, *arguments: Any, **kwargs: Any) -> None:
        self.step_began, self.is_packing = perf_counter(), len(self.packer.exports) < len(self.saves)
        if self.saves and not self.is_packing:
            self.saves[-1].setdefault("packed_after", self.step_began - self.saved)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        ended = perf_counter()
        self.packer.on_step_end(args, state, control, **kwargs)
        if self.saves:
            self.saves[-1]["stall"] += perf_counter() - ended
        if self.is_packing:
            self.saves[-1]["slowed"] += ended - self.step_began - median(self.quiet_steps)
            return
        self.quiet_steps.append(ended - self.step_began)
        if len(self.quiet_steps) % QUIET_STEPS == 0:
            for folder in Path(args.output_dir).glob("checkpoint-*"):
                shutil.rmtree(folder)
            control.should_save = len(self.saves) < SAVES
            control.should_training_stop = not control.should_save

    def on_save(self, *arguments: Any, **kwargs: Any) -> None:
        self.saved = perf_counter()
        self.packer.on_save(*arguments, **kwargs)
        self.saves.append({"stall": perf_counter() - self.saved, "slowed": 0.0})


def saves(source: str, work: str, is_peer: bool) -> dict[str, float]:
    """Seconds per save, beyond the Trainer's own. Only the last norm trains, so that a step is short on a CPU."""
    if is_peer:
        timer = SaveTimer(Onebitllms())
    else:
        from optimum_ckpt import BitNetCallback

        timer = SaveTimer(BitNetCallback())
    model = AutoModelForCausalLM.from_pretrained(source, dtype="auto").requires_grad_(False)
    model.model.norm.requires_grad_(True)
    train(model, [timer], work, 2, AutoTokenizer.from_pretrained(source), max_steps=2000, save_only_model=True)
    return {key: median(save[key] for save in timer.saves[1:]) for key in timer.saves[0]}


class StepTimer(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []
        self.most_state = 0

    def on_step_end(self, *arguments: Any, optimizer: Any, **kwargs: Any) -> None:
        self.ends.append(perf_counter())
        state = sum(value.nbytes for values in optimizer.state.values() for value in values.values())
        self.most_state = max(self.most_state, state)


def fine_tuning(method: str, width: int, work: str) -> dict[str, float]:
    """AdamW in float32 on 128 tokens a step. LISA draws anew every third step."""
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "vocab_size": width * 125 // 4}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(LlamaConfig(num_hidden_layers=16, num_attention_heads=16, **sizes))
    parameters, timer, callbacks = model.num_parameters(), StepTimer(), []
    if method == "lisa":
        from optimum_ckpt import DynamicLayerActivationCallback

        callbacks = [DynamicLayerActivationCallback(n_layers=2, interval_steps=3)]
    if method == "lora":
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    train(model, [*callbacks, timer], work, 128, max_steps=13)
    return {
        "parameters": parameters,
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "state": timer.most_state,
        "step": mean(later - earlier for earlier, later in zip(timer.ends, timer.ends[1:], strict=False)),
    }
