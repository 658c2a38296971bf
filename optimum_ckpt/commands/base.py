"""What every command does around its own work."""

import atexit
import gc
import os
import signal
import sys
from abc import abstractmethod
from argparse import SUPPRESS, ArgumentParser, RawDescriptionHelpFormatter
from functools import partial
from inspect import cleandoc
from typing import Any

from optimum.commands.base import BaseOptimumCLICommand

from ..core.errors import CheckpointError
from .terminal import print_json, say

MISUSED, INTERRUPTED = 2, 130


def _parse_intermixed(parser: ArgumentParser, *args: Any) -> Any:
    """Lets OUTPUT and key=value words follow options, which argparse does not offer for a subcommand."""
    del parser.parse_known_args
    arguments, unknown = parser.parse_known_intermixed_args(*args)
    if unknown:
        say(f"error: {parser.prog} does not take {unknown[0]!r}. {_advice(parser, unknown[0])}", sys.stderr)
        sys.exit(MISUSED)
    return arguments, []


def _advice(parser: ArgumentParser, word: str) -> str:
    from difflib import get_close_matches

    name = word.partition("=")[0].lower().replace("_", "-")
    if name == "--scheme":
        return "`optimum-cli ckpt quantize` does, and it consolidates too."
    if nearest := get_close_matches(name, parser._option_string_actions, n=1, cutoff=0.7):
        return f"Did you mean {nearest[0]}?"
    return f"It is used like this: {(parser.epilog or '').splitlines()[2].strip()}"


def _skip_last_collection() -> None:
    if "torch" not in sys.modules:  # whose extensions would report leaks
        gc.freeze()


class Command(BaseOptimumCLICommand):
    """A subclass's docstring is its --help. Options that are not given are left to the API's defaults."""

    @classmethod
    def parse_args(cls, parser: ArgumentParser) -> None:
        parser.prog = "optimum-cli " + parser.prog.partition(" ")[2]
        parser.description, _, example = cleandoc(cls.__doc__ or "").partition("\n\nExamples:")
        parser.epilog = f"examples:{example}"
        parser.formatter_class = RawDescriptionHelpFormatter
        parser.argument_default = SUPPRESS
        parser.parse_known_args = partial(_parse_intermixed, parser)  # type: ignore[method-assign]
        cls.add_arguments(parser)
        group = parser.add_argument_group("reporting")
        group.add_argument("--json", action="store_true", default=False, help="print the result as JSON")
        group.add_argument("-q", "--quiet", action="store_true", default=False, help="print only errors")
        group.add_argument("--traceback", action="store_true", default=False, help="show where an error was raised")

    @staticmethod
    @abstractmethod
    def add_arguments(parser: ArgumentParser) -> None: ...

    @abstractmethod
    def execute(self, **arguments: Any) -> None: ...

    @abstractmethod
    def show(self, result: Any) -> None:
        """Prints the result for a person."""

    def report(self, result: Any) -> None:
        if self.args.json:
            print_json(result)
        elif not self.args.quiet:
            self.show(result)

    def run(self) -> None:
        # NumPy would start a spinning thread per core; our own workers are the parallelism.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        if self.args.quiet or not sys.stderr.isatty():
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up, as for Ctrl-C
        # Imports and metadata make many objects and no garbage, and nothing needs collecting on the way out.
        gc.set_threshold(100_000)
        atexit.register(_skip_last_collection)
        own = ("func", "json", "quiet", "traceback")
        try:
            self.execute(**{name: value for name, value in vars(self.args).items() if name not in own})
        except CheckpointError as error:
            if self.args.traceback:
                raise
            say(f"error: {error}", sys.stderr)
            sys.exit(1)
        except BrokenPipeError:  # as under `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(1)
        except KeyboardInterrupt:
            say("interrupted: no partial output was left.", sys.stderr)
            sys.exit(INTERRUPTED)
