"""Keeps the API key out of `ps`."""

import logging
import os
from pathlib import Path

from nereid.processes import stat_field

log = logging.getLogger(__name__)

ARG_START_FIELD = 48  # the address of the arguments in the process's memory


def hide_from_ps(pid: int, key: str) -> None:
    """Overwrites a key in the arguments of this process or a child, which any user can read."""
    try:
        arguments = Path(f"/proc/{pid}/cmdline").read_bytes()
        # Only as a flag's value, since a short key may also be part of a path.
        hidden = arguments
        for before in ("=Bearer ", "--api-key=", "--api-key\0", "--api_key=", "--api_key\0"):
            masked = f"{before}{'*' * len(key)}\0".encode()
            hidden = hidden.replace(f"{before}{key}\0".encode(), masked)
        if hidden != arguments:
            start = stat_field(pid, ARG_START_FIELD)
            with Path(f"/proc/{pid}/mem").open("r+b", buffering=0) as memory:
                os.pwrite(memory.fileno(), hidden, start)
    except OSError as cause:
        log.warning("other users may see the API key in ps: %s", cause.strerror)
