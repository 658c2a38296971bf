"""The options that the writing calls share, and their checking."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import Any

from ..core.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from ..core.errors import OptionError
from ..execution.threads import default_workers
from ..formats.weight_files import WEIGHT_FORMATS, WeightFormat

Place = str | os.PathLike[str]

DTYPE_SPELLINGS = {
    **dict.fromkeys(("float32", "fp32", "f32", "float"), FLOAT32),
    **dict.fromkeys(("bfloat16", "bf16"), BFLOAT16),
    **dict.fromkeys(("float16", "fp16", "f16", "half"), FLOAT16),
}
MAX_WORKERS = 256


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `consolidate` and `quantize`. Each is also a command-line option."""

    format: str = "safetensors"
    dtype: Any = None  # a name or a torch dtype
    config: Place | None = None
    scheme: str | None = None
    ignore: Sequence[str] = ()
    max_shard_size: int | str = "5GB"
    workers: int | None = None
    overwrite: bool = False
    dry_run: bool = False
    progress: Callable[[int, int], None] | None = None  # receives the bytes done and the bytes in all

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Options":
        known = [field.name for field in fields(cls)]
        for name in given.keys() - known:
            nearest = get_close_matches(name, known, n=1)
            raise OptionError(f"There is no option {name!r}." + (f" Did you mean {nearest[0]!r}?" if nearest else ""))
        options = cls(**given)
        _ = options.weight_format, options.target_dtype, options.max_shard_bytes, options.worker_count  # fail early
        return options

    @property
    def weight_format(self) -> WeightFormat:
        if (name := str(self.format).lower()) not in WEIGHT_FORMATS:
            raise OptionError(f"There is no format {self.format!r}. The formats are {', '.join(WEIGHT_FORMATS)}.")
        return WEIGHT_FORMATS[name]

    @property
    def target_dtype(self) -> DType | None:
        if self.dtype is None:
            return None
        if (name := str(self.dtype).lower().removeprefix("torch.")) not in DTYPE_SPELLINGS:
            raise OptionError(f"--dtype must be float32, bfloat16 or float16, not {self.dtype!r}.")
        return DTYPE_SPELLINGS[name]

    @property
    def ignored(self) -> Sequence[str]:
        return [self.ignore] if isinstance(self.ignore, str) else self.ignore or ()

    @property
    def max_shard_bytes(self) -> int:
        match = re.fullmatch(r"(\d+\.?\d*) *(?:([KMGT])(I?))?B?", str(self.max_shard_size).strip().upper())
        size = match and int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))
        if not size:
            raise OptionError(f"--max-shard-size must be a size such as 5GB or 500MiB, not {self.max_shard_size!r}.")
        return size

    @property
    def worker_count(self) -> int:
        if self.workers is not None and (type(self.workers) is not int or not 1 <= self.workers <= MAX_WORKERS):
            raise OptionError(f"--workers must be a number from 1 to {MAX_WORKERS}, not {self.workers!r}.")
        return self.workers or default_workers()
