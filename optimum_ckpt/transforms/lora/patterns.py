"""Matches the regular expressions of an adapter's config, which could be written to run for ever."""

import math
import re
import time
from typing import Any

from ...core.errors import DamagedCheckpointError

MOST_SECONDS_EACH = 1.0
MOST_SECONDS_IN_ALL = 30.0
MOST_UNROLLED = 1 << 20  # characters, once counted repeats are written out, as the compiler does
COUNTED_REPEAT = re.compile(r"\{(\d*),?(\d*)\}")
VERBOSE_FLAG = re.compile(r"\(\?[\w-]*x")  # it would let spaces and comments hide a count


class Patterns:
    """Uses `regex`, because a match of `re` cannot be given a time limit."""

    def __init__(self) -> None:
        self._compiled: dict[str, Any] = {}
        self._characters = 0
        self._seconds = 0.0

    def matches(self, pattern: str, name: str) -> bool:
        if pattern not in self._compiled:
            self._compiled[pattern] = self._compile(pattern)
        started = time.process_time()
        try:
            if self._seconds > MOST_SECONDS_IN_ALL:
                raise TimeoutError
            return bool(self._compiled[pattern].fullmatch(name, timeout=MOST_SECONDS_EACH))
        except (TimeoutError, MemoryError):
            raise _refusal(pattern, "takes too long to match") from None
        finally:
            self._seconds += time.process_time() - started

    def _compile(self, pattern: str) -> Any:
        import regex

        counts = [max(int(least or 1), int(most or 1), 1) for least, most in COUNTED_REPEAT.findall(pattern)]
        self._characters += len(pattern) * math.prod(counts)
        if self._characters > MOST_UNROLLED or VERBOSE_FLAG.search(pattern):
            raise _refusal(pattern, "is too complex")
        try:
            re.compile(pattern)  # PEFT's dialect
            return regex.compile(pattern)
        except (re.error, regex.error) as error:
            raise _refusal(pattern, f"is not a regular expression ({error})") from error


def _refusal(pattern: str, reason: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"The pattern {pattern[:80]!r} in adapter_config.json {reason}. Use plain names.")
