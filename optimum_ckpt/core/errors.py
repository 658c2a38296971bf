"""The errors that the API raises. Each message names the cause and, where there is one, the next step."""

import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

MAX_MESSAGE_LENGTH = 4000


class CheckpointError(Exception):
    """Base class of every error that optimum-ckpt raises."""

    def __str__(self) -> str:
        """Messages quote the checkpoint, whose values may be of any length. The cause and the advice are the ends."""
        text, half = super().__str__(), MAX_MESSAGE_LENGTH // 2
        return text if len(text) <= MAX_MESSAGE_LENGTH else f"{text[:half]} ... {text[-half:]}"


class CheckpointNotFoundError(CheckpointError):
    """The path does not exist, or holds no checkpoint."""


class DamagedCheckpointError(CheckpointError):
    """The checkpoint is unfinished, incomplete or corrupt, or contradicts its config."""

    format: str | None = None  # where it was recognised


class UnsupportedCheckpointError(CheckpointError):
    """The checkpoint may be sound, but this job cannot be done on it."""


class OptionError(CheckpointError):
    """An option is missing, unknown or at odds with the checkpoint."""


class OutputError(CheckpointError):
    """The output cannot be written."""


class UploadError(CheckpointError):
    """The Hub refused the credentials or the upload."""


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Blames `path` when its metadata does not have the structure that the enclosed code expects."""
    try:
        yield
    except OSError as error:
        raise unreadable(path, error) from error
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError, struct.error) as error:
        raise DamagedCheckpointError(f"{path} is malformed ({type(error).__name__}: {error!s:.200}).") from error


def unreadable(path: Path, error: OSError) -> DamagedCheckpointError:
    if isinstance(error, FileNotFoundError):
        return DamagedCheckpointError(f"{error.filename or path} is missing. Restore it, or use another checkpoint.")
    return DamagedCheckpointError(f"Cannot read {error.filename or path}: {error.strerror}.")


def findings(names_by_fault: Mapping[str, Sequence[str]]) -> list[str]:
    """A sentence for each fault that something has."""
    return [f"{fault}: {some(names)}." for fault, names in names_by_fault.items() if names]


def some(items: Iterable[object], most: int = 3) -> str:
    """The first few items, for a message: "a, b, c and 9 more"."""
    names = [str(item) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
