"""The token embedding and the language head: their tie, their size and their trainable rows."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ...core.compare import identical
from ...core.dtypes import FLOAT32
from ...core.errors import DamagedCheckpointError, UnsupportedCheckpointError, some
from ...core.model import Model, Tensors
from ...core.numeric import cast
from ...core.tensors import LazyTensor, concat
from ..ties import head_and_embedding
from .settings import Settings
from .targets import misfit

EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings|embed_in|shared|tok_embeddings|embeddings)\.weight$")
PLAIN_HEAD = re.compile(r"(language_model\.)?(lm_head|embed_out)\.weight")  # one that can be untied
HEAD = re.compile(
    rf"{PLAIN_HEAD.pattern}|(proj_out|output_projection|vocab_projector|(lm_head\.|(cls\.)?predictions\.)?decoder)\.weight"
)
LANGUAGE_CLASS = re.compile(r"CausalLM|LMHead|MaskedLM|ConditionalGeneration|PreTraining")
BARE_BACKBONE = re.compile(r"(layers|h|encoder|embeddings|embed_tokens|wte)\.")
UNKNOWN_HEAD = "the head"


@dataclass(frozen=True)
class Vocabulary:
    embedding: str
    head: str | None  # None where the adapted model has no language head
    is_tied: bool

    @staticmethod
    def of(base: Model, adapted: Collection[str], settings: Settings) -> "Vocabulary | None":
        """`adapted` are the names that the adapter uses."""
        embeddings = [name for name in base.tensors if EMBEDDING.search(name)]
        if not embeddings:
            return None
        embedding = max(embeddings, key=lambda name: (base.tensors[name].shape[:1], -len(name)))
        may_be_tied = _setting(base, "tie_word_embeddings") is not False
        if head := next(filter(HEAD.fullmatch, base.tensors), None):
            return Vocabulary(embedding, head, may_be_tied and identical(base.tensors[head], base.tensors[embedding]))
        named = next(filter(HEAD.fullmatch, adapted), None)
        if not may_be_tied or not (named or _has_language_head(base, adapted, settings)):
            return Vocabulary(embedding, None, is_tied=False)
        if embedding.startswith("language_model."):
            named = "language_model.lm_head.weight"
        known, _ = head_and_embedding(base) or (named or UNKNOWN_HEAD, None)
        return Vocabulary(embedding, known, is_tied=True)

    @property
    def partners(self) -> dict[str, str]:
        """The two names of a tied weight, each with the other."""
        return {self.embedding: self.head, self.head: self.embedding} if self.head and self.is_tied else {}

    def tensors_by_token(self, base: Model) -> list[str]:
        """Those that grow with the vocabulary."""
        rows = base.tensors[self.embedding].shape[:1]
        biases = [name for name in base.tensors if re.search(r"(lm_head|predictions|vocab_projector)\.bias$", name)]
        return [name for name in (self.embedding, self.head, *biases) if name and base.tensors[name].shape[:1] == rows]

    def settle_size(self, base: Model, merged: Model) -> Model:
        sizes = {name: merged.tensors[name].shape[0] for name in self.tensors_by_token(base)}
        size = sizes[self.embedding]
        if others := [name for name, own in sizes.items() if own != size]:
            raise DamagedCheckpointError(
                f"The vocabulary was resized, but the adapter holds only one of {self.embedding} ({size} rows) and "
                f"{others[0]} ({sizes[others[0]]}). Pass the resized model as --base-model."
            )
        if size == (former := base.tensors[self.embedding].shape[0]):
            return merged
        return _with_setting(merged, "vocab_size", size).noting(f"The vocabulary went from {former} to {size} tokens.")

    def settle_tie(self, stored: Tensors, merged: Model) -> Model:
        """The head stays tied, and is written only if the base has it `stored`, unless it now differs."""
        if not self.head or not self.is_tied:
            return merged
        if identical(merged.tensors[self.head], merged.tensors[self.embedding]):
            kept = {name: tensor for name, tensor in merged.tensors.items() if name != self.head or name in stored}
            return merged.with_tensors(kept)
        if merged.setting("is_encoder_decoder") or not PLAIN_HEAD.fullmatch(self.head):
            raise UnsupportedCheckpointError(
                f"The adapter makes {self.embedding} differ from {self.head}, and this model cannot be untied. "
                "Use the adapter without merging it."
            )
        merged = merged.noting(f"The adapter makes {self.head} differ from {self.embedding}, so they are now untied.")
        return _with_setting(merged, "tie_word_embeddings", False).with_settings(tie_word_embeddings=False)


def _has_language_head(base: Model, adapted: Collection[str], settings: Settings) -> bool:
    if base.setting("is_encoder_decoder"):  # whatever its task, it uses the embedding in several places
        return True
    if any(map(BARE_BACKBONE.match, adapted)):
        return False
    if task := settings.get("task_type"):
        return task == "CAUSAL_LM"
    return all(LANGUAGE_CLASS.search(name) for name in base.setting("architectures", []))


def _setting(model: Model, key: str) -> Any:
    return model.setting(key, model.setting("text_config", {}).get(key))


def _with_setting(model: Model, key: str, value: Any) -> Model:
    """A multimodal model has it in its text config, and perhaps at the top as well."""
    if (text := model.setting("text_config")) is None:
        return model.with_settings(**{key: value})
    model = model.with_settings(text_config={**text, key: value})
    return model if model.setting(key) is None else model.with_settings(**{key: value})


def with_rows(weight: LazyTensor, rows: LazyTensor, indices: list[int], name: str) -> LazyTensor:
    """`weight` with `rows` in place of those at `indices`: trainable tokens."""
    if rows.shape != (len(indices), *weight.shape[1:]):
        raise misfit(f"the trainable tokens of {name}", rows.shape, (len(indices), *weight.shape[1:]))
    if outside := [index for index in indices if not 0 <= index < weight.shape[0]]:
        raise DamagedCheckpointError(
            f"The adapter trains token {some(outside)}, but {name} has {weight.shape[0]} rows. "
            "Pass the resized model as --base-model."
        )
    weight, rows = cast(weight, FLOAT32, name), cast(rows, FLOAT32, name)
    slices, done = [], 0
    for index, row in sorted({index: row for row, index in enumerate(indices)}.items()):
        slices += [weight.narrow(0, done, index - done), rows.narrow(0, row, 1)]
        done = index + 1
    return concat([*slices, weight.narrow(0, done, weight.shape[0] - done)])
