"""Tied embeddings: written once, as `save_pretrained` does, with a config that agrees."""

from ..core.compare import identical
from ..core.model import Model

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
TIED_BY_DEFAULT = {"gpt2", "gpt_neo", "gpt_bigcode", "opt", "bloom", "falcon", "gemma", "gemma2", "gemma3_text"}


def is_tied(model: Model) -> bool:
    return bool(model.setting("tie_word_embeddings", model.setting("model_type") in TIED_BY_DEFAULT))


def head_and_embedding(model: Model) -> tuple[str, str] | None:
    """Their names, if the embedding is there. In encoder-decoders the tie flag means more than sharing."""
    pairs = [(head, name) for head, names in TIED_NAMES.items() for name in names if name in model.tensors]
    return pairs[0] if pairs and not model.setting("is_encoder_decoder") else None


def settle_ties(model: Model) -> Model:
    if model.config is None or (pair := head_and_embedding(model)) is None or pair[0] not in model.tensors:
        return model
    head, embedding = pair
    # transformers 4 leaves the flag out when it is true, whatever the family.
    if model.setting("tie_word_embeddings") is False:
        return model
    if not identical(model.tensors[head], model.tensors[embedding]):
        if is_tied(model):
            model = model.noting(f"{head} differs from {embedding}, so both are kept and the config is untied.")
        return _with_flag(model, False)
    model = model if is_tied(model) else _with_flag(model, True)
    return model.with_tensors({name: tensor for name, tensor in model.tensors.items() if name != head})


def _with_flag(model: Model, tied: bool) -> Model:
    if "tie_word_embeddings" in (text := model.setting("text_config", {})):
        model = model.with_settings(text_config={**text, "tie_word_embeddings": tied})
    return model.with_settings(tie_word_embeddings=tied)
