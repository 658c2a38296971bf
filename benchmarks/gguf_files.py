"""Inputs with tokenizers that GGUF can hold, and the comparison of two GGUF files."""

import json
from itertools import islice, product
from pathlib import Path
from string import ascii_letters

import gguf
import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support.llama_cpp import SPLITTERS, sentencepiece_model

from .inputs import SHAPES, random_model


def with_sentencepiece(folder: Path, shape: str) -> None:
    """llama.cpp's converter refuses a byte-level vocabulary that it has not seen, but takes any of this kind."""
    random_model(shape).save_pretrained(folder, max_shard_size="5GB")
    words = np.random.default_rng(0).choice(list(ascii_letters), (4000, 10, 6))
    lines = [" ".join(map("".join, line)) for line in words]
    (folder / "tokenizer.model").write_bytes(sentencepiece_model(lines, vocab_size=SHAPES[shape]["vocab_size"]))


def with_large_vocabulary(folder: Path, shape: str) -> None:
    """As many tokens as Qwen has, and as many merges as Llama 3."""
    random_model(shape).save_pretrained(folder, max_shard_size="5GB")
    words = ("".join(letters) for length in (2, 3, 4) for letters in product(f"Ġ{ascii_letters}", repeat=length))
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *islice(words, 152_000)]
    merges = [(token[:cut], token[cut:]) for token in tokens for cut in range(1, len(token))][:280_000]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(SPLITTERS["qwen2"])
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))


def same_model(ours: Path, theirs: Path) -> None:
    """Every tensor's type, shape and bytes, and the vocabulary."""
    got, expected = (_contents(gguf.GGUFReader(next(folder.glob("*.gguf")))) for folder in (ours, theirs))
    if wrong := [name for name in got | expected if got.get(name) != expected.get(name)]:
        raise SystemExit(f"The outputs differ in {len(wrong)} of {len(expected)} entries: {wrong[:3]}")


def _contents(reader: gguf.GGUFReader) -> dict[str, object]:
    keys = gguf.Keys.Tokenizer
    vocabulary = {key: reader.fields[key].contents() for key in (keys.LIST, keys.TOKEN_TYPE)}
    return vocabulary | {
        tensor.name: (tensor.tensor_type, tensor.shape.tolist(), memoryview(tensor.data).cast("B"))
        for tensor in reader.tensors
    }
