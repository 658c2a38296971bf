"""Refuses config values of the wrong type, which would otherwise switch a check off or be multiplied as text."""

from typing import Any

from .errors import DamagedCheckpointError
from .model import Model

MAX_COUNT = 1 << 40


def count_setting(model: Model, key: str) -> int:
    """A size or a count; 0 where the config has none."""
    if type(count := model.setting(key, 0)) is not int or not 0 <= count <= MAX_COUNT:
        raise _wrong(key, count, "a size")
    return count


def require_common_settings(model: Model) -> None:
    """Those that mean the same in every family."""
    names = model.setting("architectures", [])
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise _wrong("architectures", names, "a list of class names")
    for key in ("quantization_config", "text_config"):
        if not isinstance(section := model.setting(key, {}), dict):
            raise _wrong(key, section, "an object")


def _wrong(key: str, value: Any, expected: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"The config's {key} is {value!r:.60}, which is not {expected}. Correct config.json.")
