"""BitNet b1.58 models as transformers loads them: which modules become ternary, and the config that says so."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress

from ..core.dtypes import BFLOAT16, FLOAT32
from ..core.errors import OptionError, UnsupportedCheckpointError, some
from ..core.model import Model
from ..core.tensors import LazyTensor
from ..transforms.precision import cast_model, declare_dtype
from ..transforms.ties import head_and_embedding
from .limits import require_loadable
from .selection import BLOCK, EXPERTS, Request, Role, finite_tensors, matrices, noting_dense_share, other_spellings
from .ternary import CODES_PER_BYTE, Ternary

TIED_HEADS = ("decoder", "embed_out", "output_projection", "proj_out", "vocab_projector")


def is_trained_ternary(model: Model) -> bool:
    return bool(
        model.setting("is_bitnet_config")
        or model.setting("model_type") == "bitnet"
        or model.setting("quantization_config", {}).get("quant_method") == "bitnet"
    )


def pack(model: Model, request: Request) -> Model:
    """The `bitnet` scheme: four weights to a byte, for transformers' BitLinear."""
    _refuse_group_size(request)
    require_loadable(model, "bitnet")
    model, roles = _in_working_precision(model), matrices(model, request)
    ternary = ternary_modules(model, roles)
    # transformers 5 fuses experts into one parameter, so packed ones would not load.
    packed = [m for m in ternary if roles[m] is Role.LINEAR and not _weight(model, m).shape[0] % CODES_PER_BYTE]
    # transformers 4 also skips any module whose name merely contains an entry of the list.
    while clashes := set(_containing(packed, listed := _not_converted(model, roles.keys() - set(packed)))):
        packed = [module for module in packed if module not in clashes]
    listed += _other_spellings(model, listed, packed)
    _refuse_input_norms(model, kept=packed)

    # What cannot be packed was still ternary in training, and its latent weights mean nothing on their own.
    unpacked = sorted(set(ternary) - set(packed)) if is_trained_ternary(model) else []
    model = noting_dense_share(model, packed)
    if unpacked:
        model = model.noting(f"The loader cannot take {some(unpacked, 2)} packed, so they are dense but ternary.")

    trained = model.setting("quantization_config", {})
    settings = {
        key: trained[key] for key in ("use_rms_norm", "rms_norm_eps") if trained.get("use_rms_norm") and key in trained
    }
    model = _replace_weights(model, packed, unpacked).with_settings(
        is_bitnet_config=True,
        quantization_config={"quant_method": "bitnet", "modules_to_not_convert": listed, **settings},
    )
    return model.with_settings(pretraining_tp=1) if model.setting("pretraining_tp", 1) != 1 else model


def ternarize(model: Model, request: Request) -> Model:
    """The `bitnet-bf16` scheme: a plain bfloat16 model whose linear weights take three values each."""
    _refuse_group_size(request)
    model = _in_working_precision(model)
    ternary = ternary_modules(model, matrices(model, request))
    _refuse_input_norms(model, kept=())
    model = _replace_weights(noting_dense_share(model, ternary), (), ternary)
    return cast_model(model, BFLOAT16).without_settings("quantization_config")


def ternary_weight(model: Model, module: str) -> Ternary:
    """The module's weight as training saw it."""
    name = f"{module}.weight"
    return Ternary.of(model.tensors[name], name, FLOAT32 if model.is_online_bitnet else BFLOAT16)


def _refuse_group_size(request: Request) -> None:
    if request.group_size is not None:
        raise OptionError("BitNet has one scale per matrix, so --group-size does not apply.")


def _in_working_precision(model: Model) -> Model:
    """onebitllms works in bfloat16 throughout. Online mode ternarizes the weights as they are stored."""
    if model.is_online_bitnet and model.dtype:
        return declare_dtype(model, model.dtype)
    return cast_model(model, BFLOAT16)


def _weight(model: Model, module: str) -> LazyTensor:
    return model.tensors[f"{module}.weight"]


def ternary_modules(model: Model, roles: dict[str, Role]) -> list[str]:
    modules = [module for module, role in roles.items() if role is not Role.OTHER]
    if not model.is_online_bitnet:
        return modules
    # Exactly those that the version which trained the model replaced.
    return _unskipped(model, [m for m in modules if roles[m] is Role.LINEAR or _is_from_transformers_4(model)])


def _is_from_transformers_4(model: Model) -> bool:
    return str(model.setting("transformers_version", "5")).startswith("4.")


def _unskipped(model: Model, modules: list[str]) -> list[str]:
    skipped = model.setting("quantization_config").get("modules_to_not_convert") or []
    if _is_from_transformers_4(model):
        return sorted(set(modules) - set(_containing(modules, skipped)))
    return [module for module in modules if not any(_matches_since_5(module, entry) for entry in skipped)]


def _containing(modules: Iterable[str], entries: Collection[str]) -> list[str]:
    return [module for module in modules if any(entry in module for entry in entries)]


def _matches_since_5(module: str, entry: str) -> bool:
    with suppress(re.error):
        return module.endswith(entry) or bool(re.match(rf"(?:{entry})((?<=\.)|\.|$)", module))
    return False


def _not_converted(model: Model, dense: Iterable[str]) -> list[str]:
    """The list replaces the loader's default, so it must name the head even when that is tied and not stored.

    transformers 5 renames `embed_out` to `lm_head` on loading, so that name is always there.
    """
    head, embedding = head_and_embedding(model) or ("lm_head", "")
    entries = {match[1] if (match := EXPERTS.match(module)) else module for module in dense}
    return sorted((entries | {"lm_head", head.removesuffix(".weight")}) - {embedding.removesuffix(".weight")})


def _other_spellings(model: Model, listed: list[str], packed: list[str]) -> list[str]:
    """transformers 4 takes no regexes, so it is also given the names that tied heads have."""
    ends, regexes = other_spellings(model, listed, packed, lambda end, module: end in module)
    heads = [head for head in TIED_HEADS if regexes and not _containing(packed, [head])]
    return [*sorted({*ends, *heads} - set(listed)), *regexes]


def _noting_unrecognized(model: Model) -> Model:
    """Online mode ternarizes every nn.Linear, but a name does not always tell one from a router or an embedding."""
    if not model.is_online_bitnet:
        return model
    roles = matrices(model, Request())
    unknown = [module for module, role in roles.items() if role is Role.OTHER and BLOCK.search(module)]
    if unknown := _unskipped(model, unknown):
        return model.noting(f"{some(unknown, 2)} stayed as stored. If training ternarized them, results will differ.")
    return model


def _refuse_input_norms(model: Model, kept: Collection[str]) -> None:
    """With `use_rms_norm`, each BitLinear has a norm of its own, for which a plain linear layer has no place."""
    owners = {name.removesuffix(".rms_norm.weight") for name in model.tensors if name.endswith(".rms_norm.weight")}
    if model.setting("quantization_config", {}).get("use_rms_norm") and (lost := sorted(owners - set(kept))):
        raise UnsupportedCheckpointError(f"{some(lost, 2)} trained with use_rms_norm, and cannot be stored unpacked.")


def _replace_weights(model: Model, packed: Iterable[str], unpacked: Iterable[str]) -> Model:
    tensors = finite_tensors(model)
    for module in packed:
        weight = ternary_weight(model, module)
        tensors[f"{module}.weight"], tensors[f"{module}.weight_scale"] = weight.packed(), weight.scale()
    for module in unpacked:
        tensors[f"{module}.weight"] = ternary_weight(model, module).dense()
    return _noting_unrecognized(model).with_tensors(tensors)
