"""`ckpt export`."""

import os
import re
from argparse import ArgumentParser
from collections.abc import Sequence
from typing import Any

from ..core.errors import OptionError
from .arguments import add_lora_options, add_quantizing_options, add_reading_options, add_writing_options
from .convert import WritingCommand

OVERRIDE = re.compile(r"[\w.-]+=")


class ExportCommand(WritingCommand):
    """Pick a step of a training run and write a release: weights, config, tokenizer, model card and manifest.

    Examples:
      optimum-cli ckpt export runs/sft
      optimum-cli ckpt export runs/sft release --step best --scheme fp8 --push-to-hub me/sft-fp8
      optimum-cli ckpt export runs --recipe export.yaml experiment.child=large step=500
    """

    CALL = "export"

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        parser.usage = "%(prog)s RUN [OUTPUT] [options] [key=value ...]"
        parser.add_argument(
            "words",
            nargs="*",
            default=[],
            metavar="RUN [OUTPUT]",
            help="a run folder or one checkpoint; OUTPUT defaults to releases/<run name>/step_000500",
        )
        group = parser.add_argument_group("releasing")
        group.add_argument("--step", metavar="{latest,best,final,N}", help="default: the latest complete one")
        group.add_argument("--average-last", type=int, metavar="K", help="write the mean of K steps, up to --step")
        group.add_argument("--recipe", metavar="FILE", help="a YAML file of options; key=value words override it")
        group.add_argument("--model-class", metavar="MODULE:CLASS", help="check names and shapes against this class")
        group.add_argument("--push-to-hub", metavar="REPO", help="upload the release")
        group.add_argument("--public", action="store_true", help="make that repository public")
        add_quantizing_options(parser)
        add_reading_options(parser)
        add_lora_options(parser, merges=True)
        add_writing_options(parser, default_dtype="the config's")

    def execute(self, words: Sequence[str] = (), **arguments: Any) -> None:
        # A path can hold "=" too, as Lightning's do.
        overrides = [word for word in words if OVERRIDE.match(word) and not os.path.lexists(word)]
        paths = [word for word in words if word not in overrides]
        if len(paths) > 2:
            raise OptionError(f"After RUN and OUTPUT, words must look like key=value, and {paths[2]!r} does not.")
        super().execute(**dict(zip(("run", "output"), paths, strict=False)), overrides=overrides, **arguments)
