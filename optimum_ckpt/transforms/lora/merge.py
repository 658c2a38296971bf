"""Merges a LoRA adapter into its base. The result computes what PEFT's model computes before merging."""

from collections.abc import Collection

from ...core.compare import identical
from ...core.dtypes import FLOATS, DType
from ...core.errors import DamagedCheckpointError
from ...core.model import Model, Tensors
from ...core.numeric import cast, finite
from ...core.tensors import LazyTensor, concat
from ..experts import split_experts
from ..precision import cast_model
from .checks import lost_bias_notes, noting_effect, require_dense, require_whole
from .classification import with_task_head
from .low_rank import Update
from .parts import Parts, sort_parts
from .settings import Settings
from .targets import Targets, misfit, with_prefix
from .updates import Placer
from .vocabulary import Vocabulary, with_rows


def merge_adapter(base: Model, adapter: Model, dtype: DType | None = None) -> Model:
    """Both have their on-disk names. Each changed tensor is rounded once: to `dtype`, or to the dtype it had."""
    settings = Settings(adapter)
    require_dense(base)
    parts = sort_parts(adapter, settings)
    base = with_prefix(base, parts.names)
    former_names = base.tensors.keys()
    base = with_task_head(base, parts, settings)
    stored = base.tensors

    # For the length of the merge, a tied head is a tensor of its own.
    vocabulary = Vocabulary.of(base, parts.names, settings)
    partners = vocabulary.partners if vocabulary else {}
    base = base.with_tensors({**stored, **{name: stored[partners[name]] for name in partners if name not in stored}})
    targets = Targets(base.tensors)
    resizable = vocabulary.tensors_by_token(base) if vocabulary else []

    sources = _saved_tensors(base, parts, targets, settings, partners, resizable)
    updates = Placer(base.with_tensors({**base.tensors, **sources}), targets, settings).updates(parts.factors)
    require_whole(base, parts, sources, targets, settings)
    for name, (rows, indices) in _token_rows(parts, targets, settings, partners).items():
        sources[name] = with_rows(sources.get(name, base.tensors[name]), rows, indices, name)

    unchanged = cast_model(base, dtype) if dtype else base
    changed = {
        name: _updated(sources.get(name, base.tensors[name]), updates.get(name, []), former.dtype, name)
        for name, former in unchanged.tensors.items()
        if name in updates or name in sources
    }
    merged = unchanged.with_tensors({**unchanged.tensors, **changed})
    merged = merged.noting(*settings.notes, *lost_bias_notes(parts, sources, targets, settings))
    if vocabulary:
        merged = vocabulary.settle_tie(stored, vocabulary.settle_size(base, merged))
    before = {name: tensor for name, tensor in unchanged.tensors.items() if name in former_names or name in partners}
    merged = noting_effect(merged, before, changed, updates)
    if base.is_online_bitnet:
        merged = merged.noting("The base is in BitNet's online mode, so the update is ternarized with its weights.")
    return merged.with_tensors(
        {
            name: finite(tensor, f"The merged {name}") if name in changed and tensor.dtype in FLOATS else tensor
            for name, tensor in merged.tensors.items()
        }
    )


def _saved_tensors(
    base: Model,
    parts: Parts,
    targets: Targets,
    settings: Settings,
    partners: dict[str, str],
    resizable: Collection[str],
) -> dict[str, LazyTensor]:
    """The adapter's whole tensors, by the base tensors that they replace."""

    def placed(tensors: Tensors, is_shared: bool) -> dict[str, LazyTensor]:
        found: dict[str, LazyTensor] = {}
        for own_name, tensor in split_experts(base.with_tensors(tensors)).tensors.items():
            name = targets.require(own_name)
            fixed, former = int(name in resizable), base.tensors[name]
            if tensor.shape[fixed:] != former.shape[fixed:] or len(tensor.shape) != len(former.shape):
                raise misfit(name, tensor.shape, former.shape)
            if tensor.dtype != former.dtype and not {tensor.dtype, former.dtype} <= set(FLOATS):
                raise DamagedCheckpointError(f"The adapter has {name} as {tensor.dtype}, the base as {former.dtype}.")
            if not identical(found.setdefault(name, tensor), tensor):
                raise DamagedCheckpointError(f"The adapter holds two different tensors for {name}.")
        return {partners[name]: found[name] for name in partners if is_shared and name in found} | found

    return placed(parts.copies, True) | placed(parts.trained, settings.get("ensure_weight_tying", False))


def _token_rows(
    parts: Parts, targets: Targets, settings: Settings, partners: dict[str, str]
) -> dict[str, tuple[LazyTensor, list[int]]]:
    """PEFT gives a tied head the embedding's trainable tokens, unless it has its own."""
    if settings.get("trainable_token_indices") and not parts.token_rows:
        raise DamagedCheckpointError("The adapter lacks trainable_tokens_delta, which its config calls for.")
    found = {
        targets.require(f"{module}.weight"): (rows, settings.token_indices(module))
        for module, rows in parts.token_rows.items()
    }
    if partners:
        embedding, head = partners
        if embedding in found and not (head in found and found[head][1]):
            found[head] = found[embedding]
    return found


def _updated(weight: LazyTensor, updates: list[Update], dtype: DType, name: str) -> LazyTensor:
    if not updates:
        return cast(weight, dtype, name)
    if len(updates) == 1:
        return updates[0].applied(weight, dtype)
    entries = weight.chunk(len(updates))
    return concat([update.applied(entry, dtype) for update, entry in zip(updates, entries, strict=True)])
