"""A server with a /dev/shm of its own, which can be filled without harm to the machine's."""

import os
import subprocess
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from support.server import NEREID, running

MOUNT = 'mount -t tmpfs -o size=256m shm /dev/shm && exec "$@"'
PREFIX = ["unshare", "--map-root-user", "--mount", "sh", "-c", MOUNT, "sh"]


@cache
def can_mount():
    with suppress(OSError):
        return not subprocess.run([*PREFIX, "true"], capture_output=True, timeout=60).returncode
    return False


def serving_apart(folder, model, *flags):
    """As `serving`, and with its own /dev/shm where the machine allows that."""
    return running(folder, [*PREFIX * can_mount(), NEREID, "serve", "--model", model, *flags])


def shm_of(server):
    return Path(f"/proc/{server.process.pid}/root/dev/shm")


def regions_of(server):
    return list(shm_of(server).glob(server.triton_flag("shm-region-prefix-name") + "*"))


@contextmanager
def full_shm(server):
    folder = shm_of(server)
    assert folder.stat().st_dev != Path("/dev/shm").stat().st_dev, "it is the machine's own"
    room, filler = os.statvfs(folder), folder / "filler"
    try:
        with filler.open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, room.f_bavail * room.f_frsize)
        yield
    finally:
        filler.unlink()
