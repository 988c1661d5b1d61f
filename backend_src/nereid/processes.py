"""Starts one of Nereid's modules as a process of its own."""

import os
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path


def start_module(
    module: str,
    arguments: Sequence[object],
    environment: Mapping[str, str],
    pass_fds: Sequence[int] = (),
) -> "subprocess.Popen[bytes]":
    """`environment` is added to this process's. The process is reaped when it ends."""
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
