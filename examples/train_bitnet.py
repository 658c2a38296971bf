"""Trains a small BitNet model on the CPU, and gets each checkpoint packed while it trains.

    TORCHDYNAMO_DISABLE=1 python examples/train_bitnet.py bitnet-run

Without that variable, BitNet's layers compile themselves, which needs a C++ compiler.
"""

import sys
import tempfile

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments, set_seed

from optimum_ckpt import BitNetCallback

VOCABULARY, LENGTH = 32, 16


def online_bitnet_model():
    """In online mode, transformers keeps full-precision weights and ternarizes them in each forward pass."""
    config = LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
    )
    dense = AutoModelForCausalLM.from_config(config)
    # The mode is only taken from a saved config.
    dense.config.quantization_config = {
        "quant_method": "bitnet",
        "linear_class": "autobitlinear",
        "quantization_mode": "online",
    }
    with tempfile.TemporaryDirectory() as folder:
        dense.save_pretrained(folder)
        return AutoModelForCausalLM.from_pretrained(folder)


def main(output_dir):
    set_seed(0)
    model, callback = online_bitnet_model(), BitNetCallback()
    counting = (torch.arange(VOCABULARY)[:, None] + torch.arange(LENGTH)) % VOCABULARY
    args = TrainingArguments(output_dir, max_steps=40, save_steps=20, learning_rate=5e-3, use_cpu=True, report_to=[])
    data = [{"input_ids": row, "labels": row} for row in counting]
    Trainer(model, args, train_dataset=data, callbacks=[callback]).train()

    packed = AutoModelForCausalLM.from_pretrained(callback.exports[-1].output)
    with torch.no_grad():
        expected, got = model.eval()(counting).logits, packed(counting).logits
    difference = float((got - expected).norm() / expected.norm())
    accuracy = float((got.argmax(-1) == (counting + 1) % VOCABULARY).float().mean())
    print(f"The packed model counts with accuracy {accuracy:.0%}; its logits differ by {difference:.1e}.")
    return difference, accuracy


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "bitnet-run")
