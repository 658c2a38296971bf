"""The tokenizer as GGUF metadata: tokens, the roles of special ones, and chat templates.

gguf's SpecialVocab is not used. It needs a folder, parses tokenizer.json a second time, and prefers a stale template
in tokenizer_config.json to chat_template.jinja.
"""

import json
import re
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, Keys, TokenType

from ...core.errors import DamagedCheckpointError, OptionError, UnsupportedCheckpointError, parsing, some
from ...core.model import Model
from ...formats.json_file import MAX_BYTES
from ...formats.weight_files import GENERATION_CONFIG_NAME
from . import tokenizer_json, tokenizer_model
from .tokens import SENTENCEPIECE, SPACE, Tokens

SETTINGS = "tokenizer_config.json"
Json = dict[str, Any]

BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
NEVER_MERGED = -1e9
LLAMA_ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}  # LlamaTokenizer's defaults
KNOWN_STOPS = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>")  # llama.cpp's, by text


def add_vocabulary(model: Model, writer: GGUFWriter, pre_tokenizer: str | None) -> list[str]:
    """Adds the tokenizer to `writer`, and returns notes."""
    tokens = _read_tokens(model, pre_tokenizer)
    with parsing(Path(SETTINGS)):
        settings = _json(model, SETTINGS)
        if "added_tokens_decoder" not in settings:  # transformers reads the older file only then
            settings |= _json(model, "special_tokens_map.json")
        added = _added_tokens(model, tokens, settings)
        ids, notes = _add_tokens(tokens, added, model.setting("vocab_size"), writer)
        notes += _add_roles(model, tokens, settings, ids, writer)
        if tokens.scores is not None:
            notes += _add_prefix_space(tokens, settings, writer)
        _add_chat_templates(model, settings, writer)
    return notes


def _read_tokens(model: Model, pre_tokenizer: str | None) -> Tokens:
    if pre_tokenizer is not None and not re.fullmatch(r"[a-z0-9._-]+", pre_tokenizer):
        raise OptionError(f"--pre-tokenizer takes one of llama.cpp's names, such as llama-bpe, not {pre_tokenizer!r}.")
    if tokenizer_json.NAME in model.files:
        with parsing(Path(tokenizer_json.NAME)):
            tokens = tokenizer_json.read_tokenizer_json(_json(model, tokenizer_json.NAME), pre_tokenizer)
    elif tokenizer_model.NAME in model.files:
        with parsing(Path(tokenizer_model.NAME)):
            tokens = tokenizer_model.read_tokenizer_model(_bytes(model, tokenizer_model.NAME), pre_tokenizer)
    else:
        raise OptionError("GGUF needs a tokenizer.json or tokenizer.model. Name a model that has one with --config.")
    if pre_tokenizer not in (None, tokens.pre_tokenizer):
        raise OptionError(f"This is a SentencePiece vocabulary, whose only --pre-tokenizer is {SENTENCEPIECE}.")
    return tokens


def _bytes(model: Model, name: str) -> bytes:
    if model.files[name].nbytes > MAX_BYTES:
        raise DamagedCheckpointError(f"{name} is larger than the {MAX_BYTES >> 20} MiB allowed for a tokenizer file.")
    return model.files[name].read().tobytes()


def _json(model: Model, name: str) -> Json:
    with parsing(Path(name)):
        return dict(json.loads(_bytes(model, name).decode())) if name in model.files else {}


def _added_tokens(model: Model, tokens: Tokens, settings: Json) -> dict[int, Json]:
    added = {number: {"content": text} for text, number in _json(model, "added_tokens.json").items()}
    added |= {token["id"]: token for token in tokens.added}
    return added | {int(number): token for number, token in settings.get("added_tokens_decoder", {}).items()}


def _add_tokens(
    tokens: Tokens, added: dict[int, Json], size: int, writer: GGUFWriter
) -> tuple[dict[str, int], list[str]]:
    """One token for each row of the embedding. Returns their ids, and notes."""
    if not 0 <= min(tokens.texts) <= max(tokens.texts) < size:
        raise DamagedCheckpointError(
            f"The tokenizer has {len(tokens.texts):,} tokens and the model {size:,}. Name its own with --config."
        )
    texts = [tokens.texts.get(number) or f"[PAD{number}]" for number in range(size)]
    types = [TokenType.NORMAL if number in tokens.texts else TokenType.UNUSED for number in range(size)]
    for number, kind in tokens.types.items():
        types[number] = TokenType(kind)
    for number in filter(range(size).__contains__, added):
        texts[number] = added[number]["content"]
        if types[number] not in (TokenType.CONTROL, TokenType.UNKNOWN):
            types[number] = TokenType.CONTROL if added[number].get("special") else TokenType.USER_DEFINED

    ids = {text: number for number, text in enumerate(texts)}
    if len(ids) < size:
        repeated = (repr(text) for number, text in enumerate(texts) if ids[text] != number)
        raise UnsupportedCheckpointError(f"The tokenizer has two ids for {some(repeated)}; llama.cpp allows one.")
    if tokens.scores is None:
        writer.add_tokenizer_model("gpt2")
        writer.add_token_merges(tokens.merges)
    else:
        _mark_for_sentencepiece(texts, types, ids)
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([tokens.scores.get(number, NEVER_MERGED) for number in range(size)])
    writer.add_tokenizer_pre(tokens.pre_tokenizer)
    writer.add_token_list(texts)
    writer.add_token_types(types)

    notes = []
    if beyond := [token["content"] for number, token in added.items() if not 0 <= number < size]:
        notes.append(f"Left out the added tokens {some(beyond)}: the embedding has no rows for them.")
    if greedy := [t["content"] for t in added.values() if t.get("lstrip") or t.get("rstrip") or t.get("single_word")]:
        notes.append(f"llama.cpp ignores lstrip, rstrip and single_word, so text around {some(greedy)} may differ.")
    return ids, notes


def _mark_for_sentencepiece(texts: list[str], types: list[TokenType], ids: dict[str, int]) -> None:
    if not all(text in ids for text in BYTE_TOKENS):
        raise UnsupportedCheckpointError("The tokenizer has no byte fallback; llama.cpp would fail on a new character.")
    for text in BYTE_TOKENS:
        types[ids[text]] = TokenType.BYTE
    for number, kind in enumerate(types):
        if kind == TokenType.USER_DEFINED:  # these are looked for before spaces are escaped
            texts[number] = texts[number].replace(SPACE, " ")


def _is_llama_class(settings: Json) -> bool:
    return str(settings.get("tokenizer_class")).startswith("Llama")


def _add_roles(model: Model, tokens: Tokens, settings: Json, ids: dict[str, int], writer: GGUFWriter) -> list[str]:
    generation = _json(model, GENERATION_CONFIG_NAME)
    named: Json = settings if tokens.scores is None else LLAMA_ROLES | settings

    def candidates(role: str) -> list[int]:
        token = named.get(f"{role}_token") or ""
        found = [ids.get(token["content"] if isinstance(token, dict) else token)]
        for given in (generation.get(f"{role}_token_id"), model.setting(f"{role}_token_id")):
            found += given if isinstance(given, list) else [given]
        return [number for number in found if type(number) is int and 0 <= number < len(ids)]

    starts = candidates("bos") if tokens.leading is None else [tokens.leading]
    stops = list(dict.fromkeys(([] if tokens.trailing is None else [tokens.trailing]) + candidates("eos")))
    if not stops:
        raise DamagedCheckpointError(
            f"No end-of-text token is named, so llama.cpp would pick one. Set it in {SETTINGS}."
        )
    writer.add_eos_token_id(stops[0])
    for numbers, add in (
        (starts, writer.add_bos_token_id),
        (candidates("unk"), writer.add_unk_token_id),
        (candidates("pad"), writer.add_pad_token_id),
    ):
        if numbers:
            add(numbers[0])

    # Only Llama's class lets its settings overrule tokenizer.json.
    has_json = tokenizer_json.NAME in model.files
    overrides = settings if not has_json or _is_llama_class(settings) else {}
    adds_bos = overrides.get("add_bos_token", tokens.leading is not None or not has_json)
    writer.add_add_bos_token(bool(adds_bos and starts))
    writer.add_add_eos_token(bool(overrides.get("add_eos_token", tokens.trailing is not None)))

    others = [number for number in stops[1:] if number not in map(ids.get, KNOWN_STOPS)]
    for number, add in zip(others, (writer.add_eom_token_id, writer.add_eot_token_id), strict=False):
        add(number)
    return [f"GGUF has no room for the stop tokens {some(others[2:])}; pass them at run time."] if others[2:] else []


def _add_prefix_space(tokens: Tokens, settings: Json, writer: GGUFWriter) -> list[str]:
    override = settings.get("add_prefix_space") if _is_llama_class(settings) else None
    adds_space = tokens.prefix_space != "never" if override is None else bool(override)
    writer.add_add_space_prefix(adds_space)
    if adds_space and (tokens.prefix_space == "first" or settings.get("legacy") is False):
        return ["llama.cpp puts a space after each special token in a prompt, where this tokenizer does not."]
    return []


def _add_chat_templates(model: Model, settings: Json, writer: GGUFWriter) -> None:
    """Files win over the settings, as in transformers."""
    templates = [
        {
            "name": "default" if name == "chat_template.jinja" else Path(name).stem,
            "template": _bytes(model, name).decode(),
        }
        for name in model.files
        if name.endswith(".jinja")
    ]
    if given := templates or settings.get("chat_template") or _json(model, "chat_template.json").get("chat_template"):
        writer.add_chat_template(given)
    if names := writer.kv_data[0].get(Keys.Tokenizer.CHAT_TEMPLATES):
        names.value.sort()  # they come from a set, and the file's bytes must not vary
