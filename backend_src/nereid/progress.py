"""Shows how far a slow step of a start has come. A quick one shows nothing."""

import logging
import sys
import time
from typing import Any

from tqdm import tqdm

log = logging.getLogger(__name__)

BAR_AFTER_SECONDS = 2
LINE_EVERY_SECONDS = 30


class Progress(tqdm):  # type: ignore[type-arg]
    """A bar on a terminal. A log file gets a line now and then, not each state of the bar."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._has_terminal = bool(sys.stderr and sys.stderr.isatty())
        self._logged_at = time.monotonic()
        options |= {"delay": BAR_AFTER_SECONDS, "leave": False}
        if not self._has_terminal:
            options["ncols"] = 0  # the figures alone
        super().__init__(*arguments, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        if self._has_terminal:
            return super().display(msg, pos)  # whether it drew
        if msg is None and time.monotonic() - self._logged_at >= LINE_EVERY_SECONDS:
            self._logged_at = time.monotonic()
            log.info("%s", self)
        return False
