"""From the names of a model in training to the names that `save_pretrained` writes."""

import re
from collections.abc import Callable
from contextlib import suppress

from ..core.errors import DamagedCheckpointError
from ..core.model import Model
from ..core.names import require_plain_names
from .completeness import family_of

# Left by torch.compile, activation checkpointing and FSDP, at any depth.
WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
DATA_PARALLEL = "module."


def renamed(model: Model, rename: Callable[[str], str]) -> Model:
    origins: dict[str, str] = {}
    for name in model.tensors:
        if (other := origins.setdefault(rename(name), name)) != name:
            raise DamagedCheckpointError(f"Both {other} and {name} would be written as {rename(name)}.")
    return model.with_tensors({name: model.tensors[origin] for name, origin in origins.items()})


def strip_wrappers(model: Model) -> Model:
    require_plain_names(model.tensors)
    model = renamed(model, lambda name: WRAPPERS.sub("", name))
    while model.tensors:
        unwrapped = renamed(model, lambda name: name.removeprefix(DATA_PARALLEL))
        if not all(name.startswith(DATA_PARALLEL) for name in model.tensors):  # then it is an attribute's own name
            break
        model = unwrapped
    return model


def strip_owner(model: Model) -> Model:
    """Removes the attribute under which the user's own module held the model, as the embedding's name shows it."""
    if (family := family_of(model)) is None:
        return model
    with suppress(KeyError):
        embedding = family.prefix + next(family.outer(model))[0]
        owners = [name.removesuffix(embedding) for name in model.tensors if f".{name}".endswith(f".{embedding}")]
        if len(owners) == 1 and (owner := owners[0]):
            return renamed(model, lambda name: name.removeprefix(owner)).noting(f"Removed the prefix {owner!r}.")
    return model


def restore_head_name(model: Model) -> Model:
    """transformers 5 holds GPT-NeoX's head under another name than it saves."""
    if model.setting("model_type") != "gpt_neox":
        return model
    return renamed(model, lambda name: "embed_out.weight" if name == "lm_head.weight" else name)
