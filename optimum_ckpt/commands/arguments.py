"""Command-line options that several commands share. Their names are the API's keywords."""

from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, _ActionsContainer

SCHEMES = "bitnet, bitnet-bf16; fp8, fp8-block, w8a8, w8a16, w4a16; and for GGUF q8_0, q4_0, tq1_0, tq2_0"


def add_reading_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("reading")
    group.add_argument(
        "--config",
        metavar="PATH_OR_ID",
        help="a config.json, model folder or Hub id, for the config and tokenizer that the checkpoint lacks",
    )
    group.add_argument("--weights", metavar="NAME", help="which weights to take where there are several, such as ema")


def add_lora_options(parser: ArgumentParser, *, merges: bool | None) -> None:
    """`merges` is the command's default, or None where there is no choice."""
    group = parser.add_argument_group("LoRA")
    if merges is not None:
        help = f"merge the adapter into its base model; default: {'yes' if merges else 'no'}"
        group.add_argument("--merge-lora", action=BooleanOptionalAction, help=help)
    group.add_argument(
        "--base-model", metavar="PATH_OR_ID", help="default: the checkpoint's frozen weights, or the one it names"
    )
    group.add_argument("--lora-alpha", type=float, metavar="ALPHA", help="needed where the trainer did not save it")
    group.add_argument("--adapter", metavar="NAME", help="which adapter to take where there are several")


def add_workers_option(group: _ActionsContainer) -> None:
    group.add_argument("--workers", type=int, metavar="N", help="threads; default: the cores plus one, at most 8")


def add_writing_options(
    parser: ArgumentParser, *, ask_to_overwrite: bool = True, default_dtype: str = "as stored"
) -> None:
    group = parser.add_argument_group("writing")
    group.add_argument("-f", "--format", metavar="{safetensors,pytorch,gguf}", help="default: safetensors")
    group.add_argument("--pre-tokenizer", metavar="NAME", help="for GGUF: llama.cpp's name, where it is not recognised")
    group.add_argument("--dtype", metavar="{float32,bfloat16,float16}", help=f"default: {default_dtype}")
    group.add_argument("--max-shard-size", metavar="SIZE", help="default: 5GB")
    add_workers_option(group)
    group.add_argument("--executor", metavar="{threads,ray}", help="default: threads")
    group.add_argument("--ray-address", metavar="ADDRESS", help="an existing Ray cluster; default: start a local one")
    group.add_argument(
        "--overwrite",
        action="store_true",
        default=SUPPRESS if ask_to_overwrite else True,
        help="replace a model in the output folder" + ("" if ask_to_overwrite else " (always on here)"),
    )
    group.add_argument("--dry-run", action="store_true", help="check and plan, but write nothing")


def add_quantizing_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("quantizing")
    group.add_argument("--scheme", help=f"one of {SCHEMES}")
    group.add_argument(
        "--group-size", type=int, metavar="N", help="for w8a16, w4a16, fp8-block; default: 128 if it fits"
    )
    group.add_argument(
        "--ignore",
        nargs="+",
        action="extend",
        metavar="PATTERN",
        help="modules to leave dense: down_proj, 'layers.0.*' or 're:REGEX'",
    )
