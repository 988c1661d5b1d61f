"""Starts and sets up Nereid's own processes, and reads what Linux and torchrun say of them."""

import gc
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple


class TorchrunPlace(NamedTuple):
    rank: int
    ranks: int
    local_rank: int
    local_ranks: int
    first_host: str


def torchrun_place() -> TorchrunPlace | None:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    rank, ranks, local_rank, local_ranks = (int(os.environ[name]) for name in names)
    return TorchrunPlace(rank, ranks, local_rank, local_ranks, os.environ["MASTER_ADDR"])


def pid_namespace() -> int:
    """The id of this process's pid namespace, which differs from container to container."""
    return Path("/proc/self/ns/pid").stat().st_ino


def stat_field(pid: int, number: int) -> int:
    """A field of /proc/PID/stat, by its number in proc(5)."""
    # The second field is the command's name, in brackets, and may hold spaces.
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[number - 3])


def interrupt_on_stop_signals() -> None:
    """Has SIGINT, SIGTERM and SIGHUP raise KeyboardInterrupt."""
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if stop == signal.SIGINT or signal.getsignal(stop) != signal.SIG_IGN:  # respects nohup
            signal.signal(stop, signal.default_int_handler)


def collect_garbage_seldom(thresholds: Sequence[int] = (20_000,)) -> None:
    """For a process that has started up, and from now on makes a few objects for every token.

    With Python's first threshold of 700, each step of a large batch would have several collections.
    """
    gc.freeze()  # or the libraries' objects would make every full collection a pause in all streams
    gc.set_threshold(*thresholds)


def start_module(
    module: str,
    arguments: Sequence[object],
    environment: Mapping[str, str],
    pass_fds: Sequence[int] = (),
) -> "subprocess.Popen[bytes]":
    """Runs `python -m module`, with `environment` added to ours, and reaps it when it ends."""
    # In Triton's stub sys.executable is a guess, so name the interpreter and all its paths.
    python = Path(sys.base_exec_prefix, "bin", "python{}.{}".format(*sys.version_info))
    paths = os.pathsep.join([*filter(None, sys.path), str(Path(__file__).parents[1])])
    process = subprocess.Popen(
        [python, "-S", "-P", "-m", module, *map(str, arguments)],
        env={**os.environ, **environment, "PYTHONPATH": paths},
        stdin=subprocess.DEVNULL,
        pass_fds=pass_fds,
        start_new_session=True,  # out of reach of Ctrl-C, so that it can drain
    )
    threading.Thread(target=process.wait, daemon=True).start()
    return process
