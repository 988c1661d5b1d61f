"""Log output for the processes that Nereid starts. A library user configures their own."""

import logging
import traceback


def log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s nereid: %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("nereid").setLevel(logging.INFO)


def without_message(error: BaseException) -> str:
    """Its type and where it was raised. The message might quote a request."""
    return f"{type(error).__name__} at\n{''.join(traceback.format_tb(error.__traceback__))}"
