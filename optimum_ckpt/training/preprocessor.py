"""Saves and loads a checkpoint's preprocessor: as Hugging Face's own files where it has them, or else pickled."""

import pickle
from pathlib import Path
from typing import Any

import transformers

from ..core.errors import OptionError
from ..formats.json_file import read_json
from .saving import has_tokenizer

PICKLE_NAME = "preprocessor.pkl"
OWN_FOLDER = "preprocessor"  # for one whose files would replace the tokenizer's


def save_preprocessor(preprocessor: Any, tokenizer: Any, folder: Path) -> None:
    is_hugging_face = any(kind.__module__.startswith("transformers.") for kind in type(preprocessor).__mro__)
    if is_hugging_face and hasattr(preprocessor, "save_pretrained"):
        is_tokenizer = isinstance(preprocessor, transformers.PreTrainedTokenizerBase)
        has_another = tokenizer is not None and getattr(preprocessor, "tokenizer", tokenizer) is not tokenizer
        preprocessor.save_pretrained(folder / OWN_FOLDER if is_tokenizer or has_another else folder)
        return
    try:
        (folder / PICKLE_NAME).write_bytes(pickle.dumps(preprocessor))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise OptionError(f"The preprocessor cannot be pickled: {error}") from error


def load_preprocessor(folder: Path, trusted: bool, **kwargs: Any) -> Any:
    if (folder / PICKLE_NAME).exists():
        if trusted is not True:
            raise OptionError(
                f"{folder / PICKLE_NAME} is a pickle, and loading it can run any code. "
                "If you trust this checkpoint, pass trusted=True."
            )
        return pickle.loads((folder / PICKLE_NAME).read_bytes())
    is_apart = (folder / OWN_FOLDER).is_dir()
    folder = folder / OWN_FOLDER if is_apart else folder
    if (loader := _loader(folder) or ("AutoTokenizer" if is_apart else None)) is None:
        return None
    return getattr(transformers, loader).from_pretrained(folder, **({"trust_remote_code": trusted is True} | kwargs))


def _loader(folder: Path) -> str | None:
    """AutoProcessor alone would answer with the tokenizer where a feature extractor lies beside one."""
    if (folder / "processor_config.json").exists():
        return "AutoProcessor"
    if (path := folder / "preprocessor_config.json").exists():
        settings = read_json(path)
        if settings.get("processor_class") and has_tokenizer(folder):
            return "AutoProcessor"
        return "AutoImageProcessor" if "image_processor_type" in settings else "AutoFeatureExtractor"
    return "AutoVideoProcessor" if (folder / "video_preprocessor_config.json").exists() else None
