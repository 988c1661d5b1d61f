"""Cleans up after a `nereid serve` that was killed outright, and so could not do it itself.

It is a small process that waits for a pipe from the supervisor to close. Each line on that pipe
replaces the list of what would be left.
"""

import glob
import json
import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from nereid.processes import start_module

DYING_SECONDS = 0.5  # a process that is being killed may still make a file


class Janitor:
    """Starts the janitor's process, and tells it what there is to clean up."""

    def __init__(self, patterns: list[str]) -> None:
        """`patterns` are globs of the files and folders to remove."""
        self._patterns = patterns
        theirs, self._pipe = os.pipe()
        self._process = start_module(__name__, [theirs], {}, [theirs])
        os.close(theirs)
        self.watch(None)

    def watch(self, process_group: int | None) -> None:
        """Names the processes to kill: Triton does not end while a request is open."""
        with suppress(BrokenPipeError):
            os.write(self._pipe, json.dumps([process_group, self._patterns]).encode() + b"\n")

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        os.close(self._pipe)


def _clean_up(process_group: int | None, patterns: list[str]) -> None:
    if process_group:
        with suppress(ProcessLookupError):
            os.killpg(process_group, signal.SIGKILL)
        time.sleep(DYING_SECONDS)
    for path in (Path(name) for pattern in patterns for name in glob.glob(pattern)):  # noqa: PTH207
        shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):
            path.unlink()


if __name__ == "__main__":
    with os.fdopen(int(sys.argv[1])) as pipe:
        for line in pipe.readlines()[-1:]:
            _clean_up(*json.loads(line))
