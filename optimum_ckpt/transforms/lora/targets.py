"""Finds the base tensor that an adapter means. It has the live model's names, and the base has those on disk."""

import re
from collections import defaultdict
from collections.abc import Collection

from ...core.errors import DamagedCheckpointError, UnsupportedCheckpointError
from ...core.model import Model
from ..names import renamed
from ..ties import TIED_NAMES

# Containers that transformers adds, drops or reorders on loading, above all in multimodal models.
CONTAINERS = re.compile(r"(?<![^.])(model|language_model|vision_model)\.")
OTHER_SPELLINGS = {
    "block_sparse_moe.": "mlp.",
    "mlp.input_linear.weight": "mlp.experts.gate_up_proj",
    "mlp.output_linear.weight": "mlp.experts.down_proj",
    "mlp.router.layer.": "mlp.router.",
    "mlp.router.weight": "mlp.gate.weight",
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    "predictions.decoder.bias": "predictions.bias",
    "lm_head.decoder.bias": "lm_head.bias",
    "embed_out.": "lm_head.",
}
HEAD = re.compile(r"(lm_head|embed_out|cls|score|classifier|pre_classifier|qa_outputs)\.")


class Targets:
    def __init__(self, names: Collection[str]) -> None:
        self._names = set(names)
        self._by_essence, self._by_inner_essence = defaultdict(list), defaultdict(list)
        for name in names:
            self._by_essence[_essence(name)].append(name)
            self._by_inner_essence[_essence(name.partition(".")[2])].append(name)

    def find(self, name: str) -> str | None:
        """An adapter for a bare backbone also fits the backbone inside a model with a head."""
        if name in self._names:
            return name
        found = self._by_essence.get(_essence(name))
        if not (found or HEAD.match(name) or CONTAINERS.match(name)):
            found = self._by_inner_essence.get(_essence(name))
        return found[0] if found and len(found) == 1 else None

    def require(self, name: str) -> str:
        if (found := self.find(name)) is None:
            raise unused(name)
        return found


def unused(name: str) -> UnsupportedCheckpointError:
    return UnsupportedCheckpointError(
        f"The adapter's tensors for {name} would be left unused: the base has no such tensor. "
        "Is it the right base model?"
    )


def misfit(name: str, adapted: Collection[int], actual: Collection[int]) -> DamagedCheckpointError:
    return DamagedCheckpointError(
        f"The adapter's tensors for {name} have shape {list(adapted)}, but the base has {list(actual)}. "
        "Is it the right base model?"
    )


def with_prefix(base: Model, names: Collection[str]) -> Model:
    """A base saved as a bare backbone, as GPT-2 was, moves under the prefix that the adapter's `names` have."""
    inner_names = [name for name in names if not HEAD.match(name)] or [
        name for embeddings in TIED_NAMES.values() for name in embeddings if name.partition(".")[2] in base.tensors
    ]
    prefix, _, inner = next(iter(inner_names), "").partition(".")
    if inner not in base.tensors or any(name.startswith((f"{prefix}.", "language_model.")) for name in base.tensors):
        return base
    return renamed(base, lambda name: name if HEAD.match(name) else f"{prefix}.{name}")


def _essence(name: str) -> str:
    name = CONTAINERS.sub("", name)
    for spelling, usual in OTHER_SPELLINGS.items():
        name = name.replace(spelling, usual)
    return name
