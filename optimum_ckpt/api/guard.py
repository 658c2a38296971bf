"""Keeps the promise that the API raises only CheckpointError."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from ..core.errors import CheckpointError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def guarded(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Any look at a folder can fail, as without permission or when a mount or a bucket goes away."""

    @wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            return function(*arguments, **keywords)
        except OSError as error:
            raise CheckpointError(f"Cannot use {error.filename or 'a file'}: {error.strerror or error}.") from error

    return call
