"""Export recipes: options in a YAML file, and key=value words on top of it."""

import re
from collections.abc import Sequence
from typing import Any

from ..backends.locate import as_path
from ..core.errors import OptionError
from .options import Place

MAX_BYTES = 1 << 20
# YAML reads a padded step such as 000500 as octal, 320.
PADDED_NUMBER = re.compile(r"(?<=[:=])[ \t]*(0\d+)(?=[ \t]*(#.*)?\r?$)", re.MULTILINE)


def read_recipe(recipe: Place | None, overrides: Sequence[str]) -> dict[str, Any]:
    if recipe is None and not overrides:
        return {}
    from omegaconf import DictConfig, OmegaConf
    from omegaconf.errors import OmegaConfBaseException
    from yaml import YAMLError

    try:
        if recipe is not None and as_path(recipe).stat().st_size > MAX_BYTES:
            raise OptionError(f"{recipe} is larger than the {MAX_BYTES >> 20} MiB allowed for a recipe.")
        text = "" if recipe is None else as_path(recipe).read_bytes().decode("utf-8-sig")
        layers = [OmegaConf.create(_quoted(text)), OmegaConf.from_dotlist([_quoted(word) for word in overrides])]
        if not isinstance(layers[0], DictConfig):
            raise OptionError(f"{recipe} must map options to values, as in `dtype: bfloat16`.")
        merged = OmegaConf.merge(*({_keyword(key): value for key, value in _plain(layer).items()} for layer in layers))
        return _plain(merged, resolve=True)
    except (OSError, ValueError, AssertionError, RecursionError, YAMLError, OmegaConfBaseException) as error:
        raise OptionError(f"Cannot read {recipe or 'the key=value words'}: {' '.join(str(error).split())}") from error


def _plain(config: Any, resolve: bool = False) -> Any:
    from omegaconf import OmegaConf

    return OmegaConf.to_container(config, resolve=resolve, throw_on_missing=resolve)


def _quoted(text: str) -> str:
    return PADDED_NUMBER.sub(r' "\1"', text)


def _keyword(key: object) -> str:
    """Keys may be spelled as on the command line."""
    return str(key).lower().replace("-", "_")
