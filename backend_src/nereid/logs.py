"""Log output for the processes that Nereid starts. A library user configures their own."""

import logging


def log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s nereid: %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("nereid").setLevel(logging.INFO)
