"""The compressed-tensors format, which vLLM, SGLang and transformers load: its schemes, tensor names and config."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from ..core.boxes import Shape
from ..core.dtypes import FLOAT32, INT64
from ..core.errors import OptionError, UnsupportedCheckpointError, some
from ..core.model import Model
from ..core.numeric import cast
from ..core.tensors import Constant, LazyTensor
from ..transforms.precision import declare_stored_dtype
from .limits import require_loadable
from .scaled import EPSILONS, FP8, PACKED_INT4, PACKED_INT8, PLAIN_INT8, Encoding, Rounding
from .selection import (
    EXPERTS,
    Request,
    Role,
    finite_tensors,
    matches,
    matrices,
    noting_dense_share,
    other_spellings,
    stacked_experts,
)

METHOD = "compressed-tensors"
VERSION = "0.20.1"  # of the library whose output this equals
GROUP_SIZES = (128, 64, 32)  # those that runtimes have kernels for, the default first
LLAMA4_STACK = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")


@dataclass(frozen=True)
class Scheme:
    preset: str  # llm-compressor's name for it
    format: str
    encoding: Encoding
    strategy: str  # one scale for each channel, group or block

    @property
    def is_packed(self) -> bool:
        return self.encoding.per_element > 1

    def tensors(self, name: str, weight: LazyTensor, size: int) -> dict[str, LazyTensor]:
        tile = {"channel": (1, weight.shape[1]), "group": (1, size), "block": (size, size)}[self.strategy]
        weight = weight if weight.dtype in EPSILONS else cast(weight, FLOAT32, name)
        codes, scales = Rounding(name, self.encoding, *tile).apply(weight)
        if not self.is_packed:
            return {name: codes, f"{name}_scale": scales}
        return {f"{name}_packed": codes, f"{name}_scale": scales, f"{name}_shape": _recorded(weight.shape)}

    def config_group(self, target: str, size: int) -> dict[str, Any]:
        def arguments(strategy: str, dynamic: bool) -> dict[str, Any]:
            return {
                "num_bits": self.encoding.bits,
                "type": "float" if self.encoding == FP8 else "int",
                "symmetric": True,
                "strategy": strategy,
                "group_size": size if strategy == "group" else None,
                "block_structure": [size, size] if strategy == "block" else None,
                "dynamic": dynamic,
            }

        inputs = {"channel": "token", "block": "group"}.get(self.strategy)
        return {
            "targets": [target],
            "format": self.format,
            "weights": arguments(self.strategy, dynamic=False),
            "input_activations": inputs and arguments(inputs, dynamic=True),
            "output_activations": None,
        }


@lru_cache  # thousands of experts have the same
def _recorded(shape: Shape) -> LazyTensor:
    return Constant(INT64, (2,), np.array(shape, INT64.carrier).tobytes())


FP8_DYNAMIC = Scheme("FP8_DYNAMIC", "float-quantized", FP8, "channel")
SCHEMES = {
    "fp8": FP8_DYNAMIC,
    "fp8-block": Scheme("FP8_BLOCK", "float-quantized", FP8, "block"),
    "w8a8": Scheme("W8A8", "int-quantized", PLAIN_INT8, "channel"),
    "w8a16": Scheme("W8A16", "pack-quantized", PACKED_INT8, "group"),
    "w4a16": Scheme("W4A16", "pack-quantized", PACKED_INT4, "group"),
}


def compress(scheme_name: str, model: Model, request: Request) -> Model:
    scheme = SCHEMES[scheme_name]
    require_loadable(model, scheme_name)
    if model.is_online_bitnet:
        raise OptionError("This model's weights mean nothing until they are ternarized. Use --scheme bitnet.")
    model = _split_llama4_experts(declare_stored_dtype(model))
    roles = matrices(model, request)
    chosen = {module: scheme for module, role in roles.items() if role is not Role.OTHER}
    model = noting_dense_share(model, list(chosen))
    _check_experts(scheme, model, roles, request)
    if scheme.strategy == "block" and (experts := [module for module in chosen if roles[module] is Role.EXPERT]):
        chosen |= dict.fromkeys(experts, FP8_DYNAMIC)
        model = model.noting("Experts have a scale per row, as in fp8: transformers cannot load them in blocks.")

    widths = {module: model.tensors[f"{module}.weight"].shape[1] for module in chosen if chosen[module] is scheme}
    model, size = _fit_group_size(scheme, model, widths, request.group_size)
    groups = {scheme.preset if size == GROUP_SIZES[0] else "config_group_0": scheme.config_group("Linear", size)}
    if target := _expert_target(scheme, roles):
        groups["experts"] = FP8_DYNAMIC.config_group(target, size)

    tensors: dict[str, LazyTensor] = {}
    for name, tensor in finite_tensors(model).items():
        own = chosen.get(name.removesuffix(".weight")) if name.endswith(".weight") else None
        tensors |= own.tensors(name, model.tensors[name], size) if own else {name: tensor}
    return model.with_tensors(tensors).with_settings(
        quantization_config={
            "quant_method": METHOD,
            "quantization_status": "compressed",
            "format": scheme.format,
            "version": VERSION,
            "config_groups": groups,
            "ignore": _ignore_list(model, roles, chosen),
            "kv_cache_scheme": None,
            "global_compression_ratio": None,
            "transform_config": {},
        }
    )


def _fit_group_size(scheme: Scheme, model: Model, widths: Mapping[str, int], asked: int | None) -> tuple[Model, int]:
    """Blocks must divide the inputs too, because activations are rounded in groups of the same size."""
    if scheme.strategy == "channel":
        if asked is not None:
            raise OptionError("This scheme has one scale per row, so --group-size does not apply.")
        return model, GROUP_SIZES[0]
    if asked is not None and (type(asked) is not int or asked not in GROUP_SIZES):
        raise OptionError(f"--group-size must be one of {some(GROUP_SIZES)}, not {asked!r}.")

    def misfit(size: int) -> str:
        module = next(module for module, width in widths.items() if width % size)
        return f"{module} has {widths[module]} inputs, which {size} does not divide"

    fitting = [size for size in GROUP_SIZES if not any(width % size for width in widths.values())]
    if not fitting:
        raise UnsupportedCheckpointError(
            f"{misfit(asked or GROUP_SIZES[-1])}, and no group size fits every layer. "
            "Use --scheme fp8 or w8a8, or --ignore such layers."
        )
    if asked and asked not in fitting:
        raise OptionError(f"{misfit(asked)}. Use --group-size {fitting[0]}.")
    if not asked and fitting[0] != GROUP_SIZES[0]:
        model = model.noting(f"The {scheme.strategy} size is {fitting[0]}: {misfit(GROUP_SIZES[0])}.")
    return model, asked or fitting[0]


def _expert_target(scheme: Scheme, roles: Mapping[str, Role]) -> str | None:
    """The target of a second, FP8 group, where transformers 5 needs one to load the experts.

    It joins a layer's experts under the group whose target mentions them, or else under the first. For an integer
    group it takes only packed tensors. For an FP8 group it takes the others, times their row scales if any.
    """
    are_quantized = Role.EXPERT in roles.values()
    if scheme.encoding == FP8:
        return r"re:.*\.experts\.\d+\.\w+$" if are_quantized and scheme.strategy == "block" else None
    if any(map(EXPERTS.match, roles)) and not (are_quantized and scheme.is_packed):
        return "re:experts_load_unpacked$"  # matches no module, so other loaders are unaffected
    return None


def _check_experts(scheme: Scheme, model: Model, roles: Mapping[str, Role], request: Request) -> None:
    if stacks := [name for name in stacked_experts(model) if not any(matches(name, p) for p in request.ignore)]:
        owners = {"experts" if ".experts." in name else name.rpartition(".")[2] for name in stacks}
        raise UnsupportedCheckpointError(
            f"{stacks[0]} holds all of a layer's experts, and such a tensor cannot be quantized. "
            f"To quantize the rest, --ignore {' '.join(sorted(owners))}."
        )
    # Loaders join a layer's experts, and transformers takes either all layers packed or none.
    first: dict[str, str] = {}
    for module in roles:
        if match := EXPERTS.match(module):
            other = first.setdefault("" if scheme.is_packed else match[1], module)
            if roles[module] is not roles[other]:
                raise OptionError(
                    f"Only one of {other} and {module} would be quantized, and such a model does not load. "
                    f"--ignore all experts{'' if scheme.is_packed else ' of a layer'} or none."
                )


def _split_llama4_experts(model: Model) -> Model:
    """Llama 4 stacks its experts, transposed. Loaders want them one by one in this format, and only in this one."""
    if model.setting("model_type") not in ("llama4", "llama4_text"):
        return model
    tensors = dict(model.tensors)
    for match in filter(None, map(LLAMA4_STACK.fullmatch, model.tensors)):
        linears = match[2].split("_")
        for number, expert in enumerate(tensors.pop(match[0]).unbind()):
            for linear, weight in zip(linears, expert.chunk(len(linears), axis=1), strict=True):
                tensors[f"{match[1]}.{number}.{linear}_proj.weight"] = weight.permute(1, 0)
    return model.with_tensors(tensors)


def _ignore_list(model: Model, roles: Mapping[str, Role], chosen: Collection[str]) -> list[str]:
    dense = sorted({"lm_head", *roles} - set(chosen))
    ends, regexes = other_spellings(model, dense, chosen, lambda end, module: f".{module}".endswith(f".{end}"))
    regexes += [rf"(.*\.)?{re.escape(end)}$" for end in ends]
    if stacked_experts(model) and not any(
        map(EXPERTS.match, chosen)
    ):  # vLLM looks them up as if they were stored one by one
        regexes.append(r".*\.experts(\.|$)")
    return dense + [f"re:{regex}" for regex in regexes]
