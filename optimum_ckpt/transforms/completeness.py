"""Holds a model's tensors against its config. transformers would load a gap as random weights, with a warning."""

import re
from collections import defaultdict
from contextlib import suppress
from itertools import islice

from ..core.errors import DamagedCheckpointError, some
from ..core.model import Model
from ..core.settings import count_setting, require_common_settings
from .architectures import FAMILIES, LAYER_KEYS, Family, Shapes, layer_count
from .ties import head_and_embedding, is_tied

STANDARD_CLASS = re.compile(r"\w+(ForCausalLM|Model|Classification|ForQuestionAnswering)")
LAYER = re.compile(r"(.*?\b(?:layers|layer|h|blocks))\.(\d+)\.")
HARMLESS = re.compile(r"\.(inv_freq|attn\.bias|attention\.bias|masked_bias)$")  # buffers that older versions saved
MOST_REPORTED = 1000


def check_complete(model: Model) -> Model:
    if not model.is_transformers:
        return model
    require_common_settings(model)
    if family := family_of(model):
        for key in LAYER_KEYS:
            count_setting(model, key)
    _check_layers(model, exact=family is not None)
    if family is None or model.is_packed:
        _check_vocabulary(model)
        return model
    with suppress(KeyError):  # the config leaves a size to the class's default
        return _check_family(model, family)
    return model


def family_of(model: Model) -> Family | None:
    """None also for a variant with its own code, whose tensors are its own business."""
    is_standard = all(STANDARD_CLASS.fullmatch(name) for name in model.setting("architectures", []))
    return FAMILIES.get(model.setting("model_type")) if is_standard and not model.setting("auto_map") else None


def _check_layers(model: Model, exact: bool) -> None:
    stacks = defaultdict(set)
    for name in model.tensors:
        if match := LAYER.match(name):
            stacks[match[1]].add(int(match[2]))
    if len(stacks) != 1 or (count := layer_count(model)) is None:
        return
    ((stack, present),) = stacks.items()
    if absent := list(islice((number for number in range(count) if number not in present), MOST_REPORTED)):
        raise DamagedCheckpointError(
            f"The config has {count} layers, but {stack} lacks layer {some(absent)}. "
            "A shard is missing, or the config is another model's."
        )
    if exact and len(present) > count:
        raise DamagedCheckpointError(f"The config has {count} layers, but the checkpoint has {len(present)}.")


def _check_vocabulary(model: Model) -> None:
    pair, size = head_and_embedding(model), model.setting("vocab_size")
    if pair and type(size) is int and (shape := model.tensors[pair[1]].shape) < (size,):
        raise _contradiction(pair[1], shape, (size, *shape[1:]))


def _check_family(model: Model, family: Family) -> Model:
    absent, others = [], dict.fromkeys(model.tensors)
    for name, shape in expected_shapes(model, family):
        if name not in model.tensors:
            absent.append(name)
        elif model.tensors[name].shape != shape:
            raise _contradiction(name, model.tensors[name].shape, shape)
        others.pop(name, None)
        if len(absent) == MOST_REPORTED:
            break
    if absent:
        raise DamagedCheckpointError(
            f"The checkpoint lacks {some(absent)}, which its config calls for. "
            "A shard is missing, or the config is another model's."
        )
    extra = [name for name in others if not HARMLESS.search(name) and ".rms_norm." not in name]
    if extra and model.is_causal:
        return model.noting(f"Kept {some(extra)}, which a {model.setting('model_type')} model does not load.")
    return model


def expected_shapes(model: Model, family: Family) -> Shapes:
    has_prefix = family.head in model.tensors or any(name.startswith(family.prefix) for name in model.tensors)
    prefix = family.prefix if has_prefix else ""
    outer = list(family.outer(model))
    yield from ((prefix + name, shape) for name, shape in outer)
    for number in range(layer_count(model) or 0):
        yield from ((f"{prefix}{family.stack}.{number}.{name}", shape) for name, shape in family.layer(model, number))
    if family.head in model.tensors or (model.is_causal and not is_tied(model)):
        yield family.head, outer[0][1]


def _contradiction(name: str, actual: tuple[int, ...], expected: tuple[int, ...]) -> DamagedCheckpointError:
    return DamagedCheckpointError(
        f"{name} has shape {list(actual)}, but the config calls for {list(expected)}. "
        "A rank is missing, or the config is another model's."
    )
