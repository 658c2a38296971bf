"""The options that the writing calls share, and their checking."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import Any, TypeVar

from ..core.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from ..core.errors import OptionError
from ..core.remote import is_remote
from ..formats.weight_files import WEIGHT_FORMATS

Place = str | os.PathLike[str]

DTYPE_SPELLINGS = {
    **dict.fromkeys(("float32", "fp32", "f32", "float"), FLOAT32),
    **dict.fromkeys(("bfloat16", "bf16"), BFLOAT16),
    **dict.fromkeys(("float16", "fp16", "f16", "half"), FLOAT16),
}
FORMATS = (*WEIGHT_FORMATS, "gguf")
MAX_WORKERS = 256

AnyOptions = TypeVar("AnyOptions", bound="Options")

# Values come from YAML too, where a quoted "false" would otherwise count as true.
_FLAG = "true or false", lambda value: type(value) is bool
KINDS: dict[object, tuple[str, Callable[[Any], bool]]] = {
    bool: _FLAG,
    bool | None: _FLAG,
    int | None: ("a whole number above zero", lambda value: type(value) is int and value > 0),
    float | None: ("a number above zero", lambda value: type(value) in (int, float) and 0 < value < math.inf),
    str | None: ("a name", lambda value: isinstance(value, str)),
    Place | None: ("a path", lambda value: isinstance(value, str | os.PathLike) or is_remote(value)),
    Sequence[str]: ("a list of names", lambda value: isinstance(value, Sequence) and {*map(type, value)} <= {str}),
    Mapping[str, Any] | None: ("a mapping", lambda value: isinstance(value, Mapping)),
}


def require_known(given: Iterable[str], known: Sequence[str], prefix: str = "") -> None:
    for name in given:
        if name not in known:
            nearest = get_close_matches(str(name).lower(), known, n=1, cutoff=0.5)
            advice = f"Did you mean {prefix + nearest[0]!r}?" if nearest else f"The options are {', '.join(known)}."
            raise OptionError(f"There is no option {prefix + str(name)!r}. {advice}")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The API's keyword arguments. Each is also a command-line option, and docs/commands.md describes them."""

    config: Place | None = None
    weights: str | None = None
    base_model: Place | None = None
    merge_lora: bool | None = None
    lora_alpha: float | None = None
    adapter: str | None = None

    scheme: str | None = None
    ignore: Sequence[str] = ()
    group_size: int | None = None
    pre_tokenizer: str | None = None

    format: str | None = None
    dtype: Any = None  # a name or a torch dtype
    max_shard_size: int | str = "5GB"
    workers: int | None = None
    executor: str | None = None
    ray_address: str | None = None
    overwrite: bool = False
    dry_run: bool = False
    progress: Callable[[int, int], None] | None = None  # receives the bytes done and the bytes in all

    @classmethod
    def parse(cls: type[AnyOptions], given: Mapping[str, Any]) -> AnyOptions:
        require_known(given, [field.name for field in fields(cls)])
        return cls(**{name: value for name, value in given.items() if value is not None})

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            kind, is_valid = KINDS.get(field.type, ("", lambda _: True))
            if value is not None and not is_valid(value):
                raise OptionError(f"--{field.name.replace('_', '-')} must be {kind}, not {value!r}.")
        if self.format is not None and self.format.lower() not in FORMATS:
            raise OptionError(f"There is no format {self.format!r}. The formats are {', '.join(FORMATS)}.")
        if self.workers and self.workers > MAX_WORKERS:
            raise OptionError(f"--workers must be a number from 1 to {MAX_WORKERS}, not {self.workers!r}.")
        _ = self.target_dtype, self.max_shard_bytes, self.uses_ray  # they check their own

    @property
    def target_dtype(self) -> DType | None:
        if self.dtype is None:
            return None
        if (name := str(self.dtype).lower().removeprefix("torch.")) not in DTYPE_SPELLINGS:
            raise OptionError(
                f"--dtype must be float32, bfloat16 or float16, not {self.dtype!r}. Fewer bits are a --scheme."
            )
        return DTYPE_SPELLINGS[name]

    @property
    def ignored(self) -> Sequence[str]:
        return [self.ignore] if isinstance(self.ignore, str) else self.ignore

    @property
    def max_shard_bytes(self) -> int:
        match = re.fullmatch(r"(\d+\.?\d*) *(?:([KMGT])(I?))?B?", str(self.max_shard_size).strip().upper())
        size = match and int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))
        if not size:
            raise OptionError(f"--max-shard-size must be a size such as 5GB or 500MiB, not {self.max_shard_size!r}.")
        return size

    @property
    def uses_ray(self) -> bool:
        name = (self.executor or ("ray" if self.ray_address else "threads")).lower()
        if name not in ("threads", "ray") or (self.ray_address and name != "ray"):
            raise OptionError(
                f"--executor must be {'' if self.ray_address else 'threads or '}ray, not {self.executor!r}."
            )
        return name == "ray"
