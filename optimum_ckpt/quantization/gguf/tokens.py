"""A vocabulary, whichever file it came from."""

from dataclasses import dataclass, field
from typing import Any

from ...core.errors import UnsupportedCheckpointError

SENTENCEPIECE = "default"  # its pre-tokenizer's name
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece writes it


@dataclass(frozen=True)
class Tokens:
    texts: dict[int, str]
    pre_tokenizer: str
    types: dict[int, int] = field(default_factory=dict)  # of those that are not normal
    merges: list[str] = field(default_factory=list)  # byte-level BPE has merges,
    scores: dict[int, float] | None = None  # and SentencePiece has scores
    added: list[dict[str, Any]] = field(default_factory=list)  # as tokenizer.json lists them
    leading: int | None = None  # the token that is put before every text,
    trailing: int | None = None  # and the one after it
    prefix_space: str = "never"  # or "first" or "always": for the text alone, or after special tokens too


def unknown_rules(file: str, what: str) -> UnsupportedCheckpointError:
    return UnsupportedCheckpointError(
        f"llama.cpp may not split text as the {what} in {file} does, and would then feed the model other tokens. "
        "If it has matching rules, name them with --pre-tokenizer."
    )
