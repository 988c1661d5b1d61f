"""`nereid train-drafter`."""

import argparse
import sys
from pathlib import Path

from nereid.cli import extras, flags
from nereid.errors import StartupError
from nereid.settings import Settings

KINDS = ("medusa", "eagle", "eagle3", "redrafter")
SETTINGS = ("model", "revision", "dtype", "device", "threads")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kinds", nargs="+", choices=KINDS, help="Several share one corpus.")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FOLDER", help="Each goes in FOLDER/KIND."
    )
    parser.add_argument(
        "--prompts",
        type=Path,
        metavar="FILE",
        help="One on each line, or .jsonl with `prompt` or `messages`. Default: general ones.",
    )
    for flag, least, default, description in [
        ("--tokens", 1000, 60000, "Tokens of text for the model to write."),
        ("--epochs", 1, 2, "Passes over that text."),
    ]:
        text = description + " Default: %(default)s."
        parser.add_argument(
            flag, type=flags.at_least(least), default=default, metavar="N", help=text
        )
    flags.add_settings(parser, SETTINGS)


def train(arguments: argparse.Namespace) -> int:
    extras.require("server", *extras.ENGINE)
    from nereid.training.prompts import built_in_prompts, read_prompts

    settings = Settings.from_environment(**flags.given(arguments, SETTINGS))
    prompts = read_prompts(arguments.prompts) if arguments.prompts else built_in_prompts()
    folders = {kind: _empty_folder(arguments.out / kind) for kind in arguments.kinds}
    from nereid.training.distil import distil

    results: dict[str, float] = {}
    for name, rate in distil(settings, folders, prompts, arguments.tokens, arguments.epochs):
        results[name] = rate
        where = f"; serve it with --draft-model {folders[name]}" if name in folders else ""
        print(f"{name}: {rate:.2f} tokens a step on held-out prompts{where}", flush=True)
        if name in folders and rate <= results["bigram"]:
            print(f"nereid: {name} is no better than the table; raise --tokens", file=sys.stderr)
    return 0


def _empty_folder(folder: Path) -> Path:
    """Makes an output folder before training, so that a bad path does not waste the run."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as cause:
        raise StartupError(f"cannot make {folder}: {cause.strerror}") from None
    if any(folder.iterdir()):
        raise StartupError(f"{folder} is not empty; remove it or choose another --out")
    return folder
