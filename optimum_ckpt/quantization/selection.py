"""Chooses the modules to quantize, for every scheme.

A loader replaces each `nn.Linear` that the config does not list, and nothing else. Names are all we have, so a
matrix is quantized only if its name makes it a linear layer of a transformer block, and every other one is listed.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from fnmatch import fnmatchcase
from functools import cache

from ..core.dtypes import FLOATS
from ..core.errors import OptionError, UnsupportedCheckpointError
from ..core.model import Model
from ..core.numeric import finite, must_be_finite
from ..core.tensors import LazyTensor
from ..transforms.architectures import FAMILIES
from ..transforms.ties import HEADS

LINEAR = re.compile(
    r"\w*_proj(_with_mqa)?|query_key_value|query|key|value|dense(_h_to_4h|_4h_to_h)?|fc(1[12]?|2|_in|_out)|c_attn"
    r"|c_fc(_[01])?|w[123]|w?[qkvo]|wi(_[01])?|[wW]qkv|W[io]|W_pack|([qkv]|out)_lin|lin[12]"
)
BLOCK = re.compile(r"(^|\.)(layers|layer|h|blocks|block)\.\d+\.")
EXPERTS = re.compile(r"(.*\.experts)\.")
STACK = re.compile(r"expert|moe\.|(in|out)put_linear")  # of a parameter that holds all of a layer's experts
OUTSIDE_BLOCKS = r"(?!.*\.\d+\.).*"
OFF_LIMITS = re.compile(
    r"vision|visual|audio|image|speech|tower|sam_model|vpm|vqmodel"  # encoders for other modalities
    r"|projector|connector|resampler|perceiver|qformer|embed|router|indexer"
    r"|mamba|mixer\.(in|out|x|dt)_proj|linear_attn|DenseReluDense\.wo"  # the model reads `.weight` itself
)
# Their matrices are [in, out], and no nn.Linear.
CONV1D_FAMILIES = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp")


class Role(Enum):
    LINEAR = "a linear layer of a block"
    EXPERT = "a linear layer of an expert"
    OTHER = "an embedding, head, router or anything unknown"


@dataclass(frozen=True)
class Request:
    """What the user asked of a scheme."""

    ignore: Sequence[str] = ()
    group_size: int | None = None


def matrices(model: Model, request: Request) -> dict[str, Role]:
    """The role of each module that has a 2-D float weight. Ignored modules count as OTHER."""
    modules = [
        name.removesuffix(".weight")
        for name, tensor in model.tensors.items()
        if name.endswith(".weight") and len(tensor.shape) == 2 and tensor.dtype in FLOATS
    ]
    roles = {module: _role(module, model) for module in modules}
    for pattern in request.ignore:
        ignored = [module for module in (*modules, *HEADS, *stacked_experts(model)) if matches(module, pattern)]
        if not ignored:
            raise OptionError(f"--ignore {pattern!r} matches no module. Modules have names like {modules[-1:]}.")
        roles |= {module: Role.OTHER for module in ignored if module in roles}
    return roles


def stacked_experts(model: Model) -> list[str]:
    """The parameters that still hold several experts each. They are no linear layers, so no loader replaces them."""
    return [
        name.removesuffix(".weight")
        for name, tensor in model.tensors.items()
        if len(tensor.shape) == 3 and min(tensor.shape) > 1 and BLOCK.search(name) and STACK.search(name)
    ]


def _role(module: str, model: Model) -> Role:
    is_linear = BLOCK.search(module) and LINEAR.fullmatch(module.rpartition(".")[2]) and not OFF_LIMITS.search(module)
    if not is_linear or not model.tensors[f"{module}.weight"].size or (".c_" in module and _has_conv1d(model)):
        return Role.OTHER
    return Role.EXPERT if EXPERTS.match(module) else Role.LINEAR


def model_types(model: Model) -> list[str]:
    """The model's own, and those of its parts."""
    parts = [part for part in (model.config, *(model.config or {}).values()) if isinstance(part, Mapping)]
    return [str(part["model_type"]) for part in parts if "model_type" in part]


def _has_conv1d(model: Model) -> bool:
    return any(family in CONV1D_FAMILIES for family in model_types(model))


def matches(module: str, pattern: str) -> bool:
    """A pattern is `re:` and a regex, or a glob for any run of whole components of the module's path."""
    if not pattern.startswith("re:"):
        return fnmatchcase(f".{module}.", f"*.{pattern.removesuffix('.weight')}.*")
    try:
        return bool(re.match(pattern.removeprefix("re:"), module))
    except re.error as error:
        raise OptionError(f"--ignore {pattern!r} is not a valid regex: {error}.") from error


def noting_dense_share(model: Model, chosen: Sequence[str]) -> Model:
    """Reports what quantizing `chosen` leaves dense, and refuses if that is everything."""
    if not chosen:
        reason = " (its Conv1D layers cannot be)" if _has_conv1d(model) else ""
        raise UnsupportedCheckpointError(f"The model has no linear layer that can be quantized{reason}.")
    share = 1 - sum(model.tensors[f"{module}.weight"].nbytes for module in chosen) / model.nbytes
    return model.noting(f"Quantized {len(chosen)} linear layers; {share:.1%} of the source's bytes stayed dense.")


def other_spellings(
    model: Model, dense: Collection[str], chosen: Collection[str], covers: Callable[[str, str], bool]
) -> tuple[list[str], list[str]]:
    """Ends of paths, and regexes, that match the dense modules and none of the chosen.

    Loaders hold the list against their own paths. In many families those differ from the stored names, and a tied
    head has no stored name at all. `covers` tells whether the loader would match an end with a module.
    """
    if model.setting("model_type") in FAMILIES:
        return [], []

    @cache
    def is_free(end: str) -> bool:
        return not end[:1].isdigit() and not any(covers(end, module) for module in chosen)

    def shortest(module: str) -> str:
        parts = module.split(".")
        return next(filter(is_free, (".".join(parts[start:]) for start in reversed(range(len(parts))))), module)

    words = {"router", "vision", *(match[0] for module in dense if (match := OFF_LIMITS.search(module)))}
    regexes = [OUTSIDE_BLOCKS, f".*({'|'.join(sorted(map(re.escape, words)))}).*"]
    return sorted(set(map(shortest, dense))), regexes


def finite_tensors(model: Model) -> dict[str, LazyTensor]:
    """The model's tensors, refusing NaN and infinity when they are read."""
    return {
        name: finite(tensor, name) if must_be_finite(tensor, name) else tensor for name, tensor in model.tensors.items()
    }
