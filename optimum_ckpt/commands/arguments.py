"""Command-line options that several commands share. Their names are the API's keywords."""

from argparse import ArgumentParser

SCHEMES = "bitnet, bitnet-bf16"


def add_reading_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("reading")
    group.add_argument(
        "--config",
        metavar="PATH_OR_ID",
        help="a config.json, model folder or Hub id, for the config and tokenizer that the checkpoint lacks",
    )


def add_writing_options(parser: ArgumentParser, *, ask_to_overwrite: bool = True) -> None:
    group = parser.add_argument_group("writing")
    group.add_argument("-f", "--format", metavar="{safetensors,pytorch}", help="default: safetensors")
    group.add_argument("--dtype", metavar="{float32,bfloat16,float16}", help="default: as stored")
    group.add_argument("--max-shard-size", metavar="SIZE", help="default: 5GB")
    group.add_argument("--workers", type=int, metavar="N", help="threads; default: the cores plus one, at most 8")
    group.add_argument(
        "--overwrite",
        action="store_true",
        default=not ask_to_overwrite,
        help="replace a model in the output folder" + ("" if ask_to_overwrite else " (always on here)"),
    )
    group.add_argument("--dry-run", action="store_true", help="check and plan, but write nothing")


def add_quantizing_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("quantizing")
    group.add_argument("--scheme", help=f"one of {SCHEMES}")
    group.add_argument(
        "--ignore",
        nargs="+",
        action="extend",
        metavar="PATTERN",
        help="modules to leave dense: down_proj, 'layers.0.*' or 're:REGEX'",
    )
