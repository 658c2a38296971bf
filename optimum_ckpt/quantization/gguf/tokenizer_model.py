"""Reads SentencePiece's tokenizer.model. Its library would need protobuf as well to show the settings."""

import struct
from collections.abc import Iterator
from typing import Any

from gguf import TokenType

from ...core.errors import UnsupportedCheckpointError
from .tokens import SENTENCEPIECE, Tokens, unknown_rules

NAME = "tokenizer.model"

# Field numbers in sentencepiece_model.proto. Its types of piece have the numbers of GGUF's token types.
PIECE, TRAINER, NORMALIZER = 1, 2, 3
TEXT, SCORE, TYPE = 1, 2, 3
ALGORITHM, SPACE_AS_SUFFIX, BPE = 3, 24, 2
REWRITES, PREFIX_SPACE, SQUEEZES_SPACES = 2, 3, 4

VARINT, DELIMITED, FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types


def read_tokenizer_model(data: bytes, pre_tokenizer: str | None) -> Tokens:
    fields = list(_fields(data))
    pieces = [dict(_fields(value)) for number, value in fields if number == PIECE]
    trainer, normalizer = (dict(_fields(dict(fields)[number])) for number in (TRAINER, NORMALIZER))
    if trainer.get(ALGORITHM) != BPE:
        raise UnsupportedCheckpointError(f"{NAME} is not a BPE model, and llama.cpp would tokenize as if it were.")
    edits_text = normalizer.get(REWRITES) or normalizer.get(SQUEEZES_SPACES, True) or trainer.get(SPACE_AS_SUFFIX)
    if edits_text and pre_tokenizer is None:
        raise unknown_rules(NAME, "normalizer")
    return Tokens(
        {number: piece[TEXT].decode() for number, piece in enumerate(pieces)},
        SENTENCEPIECE,
        types={number: TokenType(piece[TYPE]) for number, piece in enumerate(pieces) if TYPE in piece},
        scores={number: struct.unpack("<f", piece.get(SCORE, bytes(4)))[0] for number, piece in enumerate(pieces)},
        prefix_space="always" if normalizer.get(PREFIX_SPACE, True) else "never",
    )


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """The number and the value, an integer or bytes, of each field of a protobuf message."""
    position = 0

    def varint() -> int:
        nonlocal position
        value = 0
        for shift in range(0, 70, 7):
            byte, position = data[position], position + 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("a number is too long")

    while position < len(data):
        number, wire_type = divmod(varint(), 8)
        if wire_type == VARINT:
            yield number, varint()
            continue
        length = varint() if wire_type == DELIMITED else FIXED_BYTES[wire_type]
        position += length
        if position > len(data):
            raise ValueError("it is cut short")
        yield number, data[position - length : position]
