"""Reads tokenizer.json. llama.cpp has its splitting rules built in, so the file's must be recognised among them."""

from typing import Any

from ...core.errors import UnsupportedCheckpointError
from .tokens import SENTENCEPIECE, SPACE, Tokens, unknown_rules

NAME = "tokenizer.json"
Json = dict[str, Any]

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_PREFIX, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|" + _PREFIX + r"\p{L}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA3 = _WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN2 = _WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_TEKKEN = f"{_PREFIX}{_UPPER}*{_LOWER}+|{_PREFIX}{_UPPER}+{_LOWER}*" + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
_DIGIT, _PUNCTUATION, _BYTES = r"\p{N}", "punctuation", "bytes"

# The steps, and whether a word that is in the vocabulary skips merging.
PRE_TOKENIZERS = {
    ((_GPT2, _BYTES), False): "gpt-2",
    ((_DIGIT, _GPT2, _BYTES), False): "smollm",
    ((_LLAMA3, _BYTES), True): "llama-bpe",
    ((_LLAMA3, _BYTES), False): "smaug-bpe",
    ((_QWEN2, _BYTES), False): "qwen2",
    ((_TEKKEN, _BYTES), True): "tekken",
    ((_PUNCTUATION, _GPT2, _BYTES, r"\p{N}+", "[0-9][0-9][0-9]"), False): "falcon",
}
# Splitting off single digits changes nothing where no token joins a digit to anything.
WITHOUT_NUMBER_TOKENS = {((_PUNCTUATION, _GPT2, _BYTES, _DIGIT), False): "falcon"}

_ESCAPE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_PREPEND = {"type": "Prepend", "prepend": SPACE}


def read_tokenizer_json(content: Json, pre_tokenizer: str | None) -> Tokens:
    model = content["model"]
    normalizers = _steps(content.get("normalizer"), "normalizers")
    splitters = _steps(content.get("pre_tokenizer"), "pretokenizers")
    is_byte_level = any(step["type"] == "ByteLevel" for step in splitters)
    is_plain_bpe = "merges" in model and not (model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"))
    if not is_plain_bpe or not (is_byte_level or model.get("byte_fallback")):
        raise UnsupportedCheckpointError(
            f"{NAME} holds a {model.get('type')} tokenizer. GGUF needs byte-level BPE, or BPE with byte fallback."
        )
    ids, merges = model["vocab"], model["merges"]
    texts = dict(zip(ids.values(), ids, strict=True))
    leading, trailing = _surrounding(content.get("post_processor"))
    common: Json = {"added": content.get("added_tokens") or [], "leading": leading, "trailing": trailing}

    if is_byte_level:
        # llama.cpp composes no accents, but nearly all text has them composed already.
        if pre_tokenizer is None and any(step["type"] != "NFC" for step in normalizers):
            raise unknown_rules(NAME, "normalizer")
        for rank, merge in enumerate(merges):  # in place: the pairs are most of a large vocabulary's memory
            merges[rank] = merge if isinstance(merge, str) else " ".join(merge)
        return Tokens(texts, pre_tokenizer or _recognised(splitters, model), merges=merges, **common)

    prefix_space = _prefix_space(normalizers, splitters)
    if pre_tokenizer is None and (prefix_space is None or model.get("ignore_merges")):
        raise unknown_rules(NAME, "pre-tokenizer")
    # llama.cpp joins the pair that gives the token of highest score, so a token scores by its earliest merge.
    joined = [merge.replace(" ", "", 1) if isinstance(merge, str) else "".join(merge) for merge in merges]
    scores = {ids[joined[rank]]: -float(rank) for rank in reversed(range(len(joined)))}
    return Tokens(texts, SENTENCEPIECE, scores=scores, prefix_space=prefix_space or "always", **common)


def _steps(step: Json | None, key: str) -> list[Json]:
    if step is None:
        return []
    return [each for child in step[key] for each in _steps(child, key)] if step["type"] == "Sequence" else [step]


def _recognised(splitters: list[Json], model: Json) -> str:
    rules = tuple(rule for step in splitters for rule in _rules(step)), bool(model.get("ignore_merges"))
    if rules in PRE_TOKENIZERS:
        return PRE_TOKENIZERS[rules]
    if rules in WITHOUT_NUMBER_TOKENS and not any(char.isnumeric() for merge in model["merges"] for char in merge):
        return WITHOUT_NUMBER_TOKENS[rules]
    raise unknown_rules(NAME, "pre-tokenizer")


def _rules(step: Json) -> list[str | None]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [_GPT2, _BYTES] if step.get("use_regex", True) else [_BYTES]
        case {"type": "Digits", "individual_digits": single}:
            return [_DIGIT if single else f"{_DIGIT}+"]
        case {"type": "Punctuation", "behavior": "Contiguous"}:
            return [_PUNCTUATION]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return [pattern]
    return [None]


def _prefix_space(normalizers: list[Json], splitters: list[Json]) -> str | None:
    """None unless the steps do what SentencePiece does: escape spaces, perhaps prepend one, and nothing else."""
    if not splitters and normalizers in ([_ESCAPE], [_PREPEND, _ESCAPE]):
        return "always" if _PREPEND in normalizers else "never"
    match normalizers, splitters:
        case [], [{"type": "Metaspace", "split": False, "replacement": mark, "prepend_scheme": when}] if mark == SPACE:
            return when
    return None


def _surrounding(post_processor: Json | None) -> tuple[int | None, int | None]:
    """The ids that go before and after every text."""
    before: list[int] = []
    after: list[int] = []
    for step in _steps(post_processor, "processors"):
        if step["type"] == "TemplateProcessing":
            side = before
            for item in step["single"]:
                if "Sequence" in item:
                    side = after
                else:
                    side += step["special_tokens"][item["SpecialToken"]["id"]]["ids"]
        elif step["type"] != "ByteLevel":
            before, after = [*before, step["cls"][1]], [*after, step["sep"][1]]
    if len(before) > 1 or len(after) > 1:
        raise UnsupportedCheckpointError(f"{NAME} puts several tokens on one side of a text, which llama.cpp cannot.")
    return next(iter(before), None), next(iter(after), None)
