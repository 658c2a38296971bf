"""An adapter for classification brings a head of its own, and the base becomes a model of that class."""

import re

from ...core.errors import UnsupportedCheckpointError
from ...core.model import Model
from ...core.numeric import cast
from .parts import Parts
from .settings import Settings
from .vocabulary import LANGUAGE_CLASS

CLASS_SUFFIXES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
ANY_SUFFIX = re.compile(r"(For[A-Z]\w+|LMHeadModel|Model)$")
TASK_HEAD = re.compile(r"(score|classifier|pre_classifier|classification_head|qa_outputs|(\w+\.)?pooler)\.")
LABEL_LAYER = re.compile(r"(score|classifier|qa_outputs|(classifier|classification_head)\.out_proj)\.weight")
LANGUAGE_HEAD = re.compile(
    r"(lm_head|embed_out|cls|vocab_\w+|(lm_|generator_|discriminator_)?predictions|sop_classifier)\."
    r"|decoder\.(weight|bias)$"
)
POOLER = re.compile(r"(^|\.)pooler\.")
POOLED_FAMILIES = ("bert", "albert", "deberta", "deberta-v2", "ernie")  # in sequence classification


def with_task_head(base: Model, parts: Parts, settings: Settings) -> Model:
    head = {name: tensor for name, tensor in parts.trained.items() if TASK_HEAD.match(name)}
    last = next(filter(LABEL_LAYER.fullmatch, head), None)
    is_new = last not in base.tensors or any(map(LANGUAGE_CLASS.search, base.setting("architectures", [])))
    if last is None or (not is_new and base.tensors[last].shape == head[last].shape):
        return base

    class_name = _class_name(base, settings, last)
    tensors, notes = dict(base.tensors), []
    if is_new:
        is_sequence = class_name.endswith(CLASS_SUFFIXES["SEQ_CLS"])
        if (
            is_sequence
            and base.setting("model_type") in POOLED_FAMILIES
            and not any(map(POOLER.search, tensors | head))
        ):
            raise UnsupportedCheckpointError(
                "The classifier was trained on a random pooler that neither the base nor the adapter holds. "
                "Train with the pooler in modules_to_save."
            )
        has_no_pooler = (class_name and not is_sequence) or "classifier.dense.weight" in head
        for name in base.tensors:
            if LANGUAGE_HEAD.match(name) or (has_no_pooler and POOLER.search(name)):
                del tensors[name]
        notes.append(f"The adapter brings the head {last}, so the model is now a {class_name or 'classifier'}.")
    tensors |= {name: cast(tensor, base.dtype or tensor.dtype, name) for name, tensor in head.items()}
    model = base.with_tensors(tensors).noting(*notes)
    return _with_labels(model.with_settings(architectures=[class_name]) if class_name else model, head[last].shape[0])


def _class_name(base: Model, settings: Settings, head: str) -> str:
    """Empty where the base does not name its class."""
    if not (classes := base.setting("architectures")):
        return ""
    if suffix := CLASS_SUFFIXES.get(settings.get("task_type")):
        return ANY_SUFFIX.sub("", classes[0]) + suffix
    if trained := settings.get("auto_mapping", {}).get("base_model_class"):
        return str(trained)
    raise UnsupportedCheckpointError(
        f"The adapter brings the head {head}, but does not say for what. "
        f"Set task_type in adapter_config.json to one of {', '.join(CLASS_SUFFIXES)}."
    )


def _with_labels(model: Model, count: int) -> Model:
    if model.config is None or len(model.setting("id2label", range(2))) == count:
        return model
    labels = {f"LABEL_{number}": number for number in range(count)}
    model = model.without_settings("num_labels", "_num_labels", "problem_type")
    model = model.with_settings(id2label={str(number): label for label, number in labels.items()}, label2id=labels)
    return model.noting(f"An adapter does not record its label names, so the {count} labels are numbered in id2label.")
