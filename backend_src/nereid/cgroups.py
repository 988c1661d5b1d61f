"""The CPU and memory limits of this process's control groups, v1 and v2. psutil sees the host's."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

PROC = Path("/proc/self")


def usable_cpus() -> int:
    """How many threads of this process can run at once."""
    allowed = len(os.sched_getaffinity(0))
    return min(allowed, math.ceil(cpu_limit() or allowed))


def one_for_every(cpus: int, most: int) -> int:
    """How many workers to start: one for every `cpus` usable cores, from 1 up to `most`."""
    return max(1, min(usable_cpus() // cpus, most))


def cpu_limit(proc: Path = PROC) -> float | None:
    """The tightest CPU quota in cores, or None."""
    limits = []
    for group in _groups("cpu", proc):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # the other version's files, or "max"
                quota, period = map(int, " ".join((group / x).read_text() for x in names).split())
                limits += [quota / period] if quota > 0 else []
    return min(limits, default=None)


def memory_limit(proc: Path = PROC) -> int | None:
    """The tightest memory limit in bytes, or None. Where v1 has no limit it gives a huge one."""
    limits = []
    for group in _groups("memory", proc):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((group / name).read_text()))
    return min(limits, default=None)


def _groups(controller: str, proc: Path) -> Iterator[Path]:
    """The folders of the process's own group and of those above it, whose limits hold too."""
    try:
        memberships, mounts = (
            (proc / name).read_text(errors="surrogateescape").splitlines()
            for name in ("cgroup", "mountinfo")
        )
    except OSError:
        return
    paths = {
        "cgroup" if names else "cgroup2": Path(path)
        for _, names, path in (line.split(":", 2) for line in memberships)
        if not names or controller in names.split(",")
    }
    for mount in mounts:
        fields = mount.split(" ")
        kind, options = fields[-3], fields[-1].split(",")
        if kind in paths and (kind == "cgroup2" or controller in options):
            # A container may have its own group mounted as the top, under the host's name for it.
            root, top = map(_unescaped, fields[3:5])
            own = paths[kind].relative_to(root) if paths[kind].is_relative_to(root) else Path()
            yield from (top / each for each in (own, *own.parents))


def _unescaped(field: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), field))
