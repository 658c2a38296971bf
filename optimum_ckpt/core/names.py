"""What a checkpoint may call a tensor or a file. Names are matched against patterns, printed, and written as UTF-8."""

import re
from collections.abc import Iterable

MAX_NAME_LENGTH = 1024
NOT_TEXT = re.compile("[\x00-\x1f\x7f\ud800-\udfff]")


def require_plain_names(names: Iterable[str]) -> None:
    for name in names:
        if len(name) > MAX_NAME_LENGTH or NOT_TEXT.search(name):
            raise ValueError(f"the name {name[:60]!r} is not plain text of at most {MAX_NAME_LENGTH:,} characters")
