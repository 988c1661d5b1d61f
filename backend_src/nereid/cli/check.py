"""`nereid check`."""

import argparse
import logging
from functools import partial
from pathlib import Path
from typing import TextIO

from nereid.cli import extras, flags
from nereid.declared import build
from nereid.errors import StartupError
from nereid.settings import Settings

SETTINGS = ("device", "dtype", "quantize", "kv_precision", "kernels", "graphs", "threads")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "The file to attach to a bug report. Default: %(default)s."
    parser.add_argument("--output", type=Path, default="nereid-check.txt", help=about)
    parser.add_argument("--model", help="Also check the kernels on this model's own weights.")
    flags.add_settings(parser, SETTINGS)


def check(arguments: argparse.Namespace) -> int:
    extras.require("backend", *extras.ENGINE)
    from nereid.checkup.report import Checkup

    # Not from the environment, whose drafter, rules or ranks are for the user's own model.
    settings = build(Settings, flags.given(arguments, (*SETTINGS, "model")), StartupError)
    try:
        file = arguments.output.open("w", encoding="utf-8", buffering=1)
    except OSError as cause:
        raise StartupError(f"cannot write {arguments.output}: {cause.strerror}") from None
    with file:
        _log_to(file)
        report = Checkup(partial(print, flush=True), partial(print, file=file))
        report.run(settings, checks_own_model=arguments.model is not None)
    print(f"The details are in {arguments.output}.")
    return 0 if report.has_passed else 1


def _log_to(file: TextIO) -> None:
    """Sends all logs to the file, as transformers warns of kernels that are not under test."""
    import transformers

    logging.getLogger("nereid").setLevel(logging.INFO)
    logging.basicConfig(stream=file, format="  log: %(message)s")
    logging.captureWarnings(True)
    transformers.logging.disable_default_handler()
    transformers.logging.enable_propagation()
    transformers.logging.disable_progress_bar()
