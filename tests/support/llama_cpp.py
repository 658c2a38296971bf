"""Runs llama.cpp's programs, and trains small tokenizers of the kinds that it reads."""

import io
import json
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

needs_llama_cpp = pytest.mark.skipif(
    not (shutil.which("llama-debug") and shutil.which("llama-tokenize")),
    reason="llama.cpp's programs are not on PATH; conda-forge has them",
)

VOCABULARY = 640
AWKWARD_TEXT = (
    "Hello  world, it's 3.14159 or 1234567; WE'LL see\tif camelCase/paths\n\n"
    "    work... (naïve) 日本語 🦙 x=y+2 \r\n end "
)
CORPUS = [*topics["types"].splitlines(), *[AWKWARD_TEXT] * 40]

WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
LLAMA3 = WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT2, BYTES = (pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=splits) for splits in (True, False))
PUNCTUATION = pre_tokenizers.Punctuation("contiguous")


def split(pattern):
    return pre_tokenizers.Split(Regex(pattern), "isolated")


SPLITTERS = {
    "gpt-2": [GPT2],
    "smollm": [pre_tokenizers.Digits(True), GPT2],
    "llama-bpe": [split(LLAMA3), BYTES],
    "smaug-bpe": [split(LLAMA3), BYTES],
    "qwen2": [split(LLAMA3.replace("{1,3}", "")), BYTES],
    "tekken": [split(TEKKEN), BYTES],
    "falcon": [PUNCTUATION, GPT2, pre_tokenizers.Digits(False), split("[0-9][0-9][0-9]")],
    "falcon, single digits": [PUNCTUATION, GPT2, pre_tokenizers.Digits(True)],
}


def run(program, *words):
    command = [program, *map(str, words)]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout


def token_ids(path, text):
    return json.loads(run("llama-tokenize", "-m", path, "-p", text, "--ids", "--no-escape", "--log-disable"))


def ids_and_last_logits(path, text):
    with tempfile.TemporaryDirectory() as folder:
        options = ["-t", 1, "-c", 512, "--no-warmup", "--no-escape", "--save-logits", "--logits-output-dir", folder]
        exact_attention = ["-fa", "off", "-ctk", "f32", "-ctv", "f32"]
        run("llama-debug", "-m", path, "-p", text, *options, *exact_attention)
        logits, ids = sorted(Path(folder).glob("*.bin"), key=lambda file: file.stem.endswith("tokens"))
        return np.fromfile(ids, np.int32).tolist(), torch.from_numpy(np.fromfile(logits, np.float32))


@cache
def byte_level_tokenizer(rules="smollm"):
    """Smaller than VOCABULARY, as tokenizers often are. Those of the Llama 3 kind put a token before each text."""
    is_llama3 = rules in ("llama-bpe", "tekken")
    tokenizer = Tokenizer(models.BPE(ignore_merges=is_llama3))
    tokenizer.normalizer = normalizers.NFC() if rules == "qwen2" else None
    tokenizer.decoder = decoders.ByteLevel()
    # Merges learnt without splitting cross every boundary, so that splitting by other rules shows.
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(SPLITTERS[rules] if "single" in rules else [BYTES])
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 10,
        special_tokens=["<|start|>", "<|stop|>"],
        initial_alphabet=alphabet,
        max_token_length=6,
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(SPLITTERS[rules])
    tokenizer.add_tokens(["<think>"])
    if is_llama3:
        template = processors.TemplateProcessing(single="<|start|> $A", special_tokens=[("<|start|>", 0)])
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<|start|>", eos_token="<|stop|>")


def sentencepiece_model(lines=CORPUS, **settings):
    """The bytes of a tokenizer.model, trained with Llama 2's settings."""
    sentencepiece = pytest.importorskip("sentencepiece")
    defaults = {
        "model_type": "bpe",
        "vocab_size": VOCABULARY - 10,
        "byte_fallback": True,
        "split_digits": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
        "num_threads": 1,
        "minloglevel": 2,
    }
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=model, **defaults | settings)
    return model.getvalue()


def converted_from_sentencepiece(processor, legacy):
    """The tokenizer.json that transformers derives: every way to join two pieces, by the score of the result."""
    ids = {processor.id_to_piece(number): number for number in range(processor.vocab_size())}
    pairs = [(piece[:cut], piece[cut:]) for piece in ids for cut in range(1, len(piece))]
    merges = [pair for pair in pairs if all(part in ids for part in pair)]
    merges.sort(key=lambda pair: -processor.get_score(ids["".join(pair)]))
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    if legacy:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
