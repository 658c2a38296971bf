"""Tied embeddings: written once, as `save_pretrained` does, with a config that agrees."""

from collections.abc import Callable

from ..core.compare import identical
from ..core.model import Model
from ..core.tensors import LazyTensor
from .architectures import FAMILIES

# A head, and the names that its embedding has in decoder-only families.
TIED_NAMES = {
    "lm_head.weight": (
        "model.embed_tokens.weight",
        "transformer.wte.weight",
        "transformer.word_embeddings.weight",
        "model.decoder.embed_tokens.weight",
        "model.language_model.embed_tokens.weight",
    ),
    "embed_out.weight": ("gpt_neox.embed_in.weight",),
}
HEADS = tuple(name.removesuffix(".weight") for name in TIED_NAMES)
TIED_BY_DEFAULT = {
    "gpt2",
    "gpt_neo",
    "gpt_bigcode",
    "opt",
    "bloom",
    "falcon",
    "gemma",
    "gemma2",
    "gemma3_text",
    "smollm3",
}


def is_tied(model: Model) -> bool:
    return bool(model.setting("tie_word_embeddings", model.setting("model_type") in TIED_BY_DEFAULT))


def head_and_embedding(model: Model) -> tuple[str, str] | None:
    """Their names, if the embedding is there. In encoder-decoders the tie flag means more than sharing."""
    pairs = [(head, name) for head, names in TIED_NAMES.items() for name in names if name in model.tensors]
    return pairs[0] if pairs and not model.setting("is_encoder_decoder") else None


def settle_ties(model: Model, same: Callable[[LazyTensor, LazyTensor], bool] = identical) -> Model:
    # transformers 4 leaves the flag out when it is true, whatever the family.
    if not model.is_transformers or model.setting("tie_word_embeddings") is False:
        return model
    if (pair := head_and_embedding(model)) is None:
        return _restore_embedding(model)
    head, embedding = pair
    if head not in model.tensors:
        return model
    if not same(model.tensors[head], model.tensors[embedding]):
        if is_tied(model):
            model = model.noting(f"{head} differs from {embedding}, so both are kept and the config is untied.")
        return _with_flag(model, False)
    model = model if is_tied(model) else _with_flag(model, True)
    return model.with_tensors({name: tensor for name, tensor in model.tensors.items() if name != head})


def _restore_embedding(model: Model) -> Model:
    """safetensors' `save_model` keeps one name of a tied pair, and it may be the head's."""
    family = FAMILIES.get(model.setting("model_type"))
    if family is None or not is_tied(model) or family.head not in model.tensors:
        return model
    embedding = next(name for name in TIED_NAMES[family.head] if name.startswith(family.prefix))
    return model.with_tensors({embedding if name == family.head else name: t for name, t in model.tensors.items()})


def _with_flag(model: Model, tied: bool) -> Model:
    if "tie_word_embeddings" in (text := model.setting("text_config", {})):
        model = model.with_settings(text_config={**text, "tie_word_embeddings": tied})
    return model.with_settings(tie_word_embeddings=tied)
