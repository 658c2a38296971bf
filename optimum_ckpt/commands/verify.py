"""`ckpt verify`."""

import sys
from argparse import ArgumentParser
from typing import TYPE_CHECKING, Any

import optimum_ckpt

from .arguments import add_lora_options, add_reading_options, add_workers_option
from .base import Command
from .terminal import Bar, print_table, progress_display, say

if TYPE_CHECKING:
    from ..api.verify import Verification


class VerifyCommand(Command):
    """Read a whole model and check it: coverage, checksums, NaN, and names and shapes against its class.

    Exits with 0 if every check passes, and with 1 otherwise.

    Examples:
      optimum-cli ckpt verify model
      optimum-cli ckpt verify model-fp8 --against run/checkpoint-500
    """

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        parser.add_argument("model", metavar="MODEL", help="a model or checkpoint in any format")
        parser.add_argument("--against", metavar="SOURCE", help="also measure each layer's distance from SOURCE")
        parser.add_argument(
            "--tolerance",
            type=float,
            metavar="ERROR",
            help="the relative error allowed per tensor; default: what rounding or the scheme explains",
        )
        parser.add_argument(
            "--with-transformers",
            action="store_true",
            help="ask transformers' loader about the common families too; it takes seconds",
        )
        add_workers_option(parser)
        add_reading_options(parser)
        add_lora_options(parser, merges=None)

    def execute(self, **arguments: Any) -> None:
        with progress_display(self.args.quiet) as progress:
            result = optimum_ckpt.verify(**arguments, progress=progress)
        self.report(result)
        if not result.ok:
            say(f"error: {result.model} failed verification. {result.problems[0]}", sys.stderr)
            sys.exit(1)

    def show(self, result: "Verification") -> None:
        if result.layers:
            largest = max(layer.relative_error or 0 for layer in result.layers) or 1
            rows: list[list[str | Bar]] = [
                [layer.layer, "NaN" if error is None else f"{error:.2e}" if error else "0", Bar((error or 0) / largest)]
                for layer in result.layers
                for error in [layer.relative_error]
            ]
            print_table(rows, ["Layer", "Relative error", ""])
            say("")
        print_table([[check.name, check.status, " ".join(check.details)] for check in result.checks])
        for note in result.notes:
            say(f"  - {note}")
        if result.ok:
            say(f"{result.model} passed in {result.seconds:.1f} s.")
