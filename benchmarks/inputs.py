"""Large checkpoints with seeded random weights."""

from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models

import optimum_ckpt
from tests.support.neuron import save_neuron

LLAMA = {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 32000, "tie_word_embeddings": False}
SHAPES: dict[str, dict[str, Any]] = {
    "tiny": LLAMA | {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 256},
    "50m": LLAMA | {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 4},
    "1b": LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 17},  # 2.3 GB
    "2b": LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 33},  # 8.6 GB in float32
    "4b": LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 18},  # 8.4 GB
    "embedding": LLAMA
    | {
        "hidden_size": 4096,
        "intermediate_size": 4096,
        "num_hidden_layers": 1,
        "vocab_size": 262144,
        "tie_word_embeddings": True,
    },
    "moe": LLAMA
    | {
        "model_type": "qwen3_moe",
        "hidden_size": 512,
        "head_dim": 64,
        "num_hidden_layers": 26,
        "num_experts": 128,
        "moe_intermediate_size": 192,
    },
}
# As many tensors as DeepSeek-V3, but small ones.
SHAPES["experts"] = SHAPES["moe"] | {
    "hidden_size": 128,
    "num_hidden_layers": 60,
    "num_experts": 256,
    "moe_intermediate_size": 128,
}


def random_model(shape: str, dtype: torch.dtype = torch.bfloat16) -> Any:
    config = transformers.AutoConfig.for_model(**({"model_type": "llama"} | SHAPES[shape]))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.to_empty(device="cpu").tie_weights()
    model.config.architectures = [type(model).__name__]

    # Drawing billions of values takes minutes, so each tensor is cut from one pool at its own offsets.
    torch.manual_seed(0)
    pool = (torch.randn(1 << 25) * 0.02).to(dtype)
    for parameter in model.parameters():
        for piece in parameter.data.view(-1).split(1 << 24):
            start = int(torch.randint(1 << 24, ()))
            piece.copy_(pool[start : start + len(piece)])
    return model


def huggingface(folder: Path, shape: str, dtype: str = "bfloat16") -> None:
    random_model(shape, getattr(torch, dtype)).save_pretrained(folder, max_shard_size="5GB")
    tokenizer = Tokenizer(models.WordLevel({"[UNK]": 0}, "[UNK]"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def quantized(folder: Path, shape: str, scheme: str) -> None:
    huggingface(folder / "source", shape)
    optimum_ckpt.export(folder / "source", folder / "release", scheme=scheme)


def transposed(folder: Path, shape: str) -> None:
    model = random_model(shape)
    torch.save({name: t.t().contiguous().t() for name, t in model.state_dict().items()}, folder / "pytorch_model.bin")
    model.config.save_pretrained(folder)


def neuron(folder: Path, shape: str, tp: int) -> None:
    model = random_model(shape)
    copies = max(1, tp // model.config.num_key_value_heads)
    save_neuron(folder, model.state_dict(), model.config.to_diff_dict(), tp, copies)
