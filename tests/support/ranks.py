"""Ranks as threads, and hosts as network namespaces."""

import subprocess
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest


def in_lockstep(run, count):
    """Each rank's `run(rank, add_up)`."""
    barrier, parts = threading.Barrier(count, timeout=30), [None] * count

    def one(rank):
        def add_up(ops, x):
            parts[rank] = x.clone()
            barrier.wait()
            x.copy_(sum(parts))
            barrier.wait()
            return x

        return run(rank, add_up)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(one, range(count)))


@contextmanager
def two_hosts():
    """The prefix that runs a command on each. They are 10.0.0.1 and 10.0.0.2, and see no other."""

    def ip(arguments):
        subprocess.run(["ip", *arguments.split()], check=True, timeout=30)

    names = [f"nereid-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    with ExitStack() as made:
        for name in names:
            try:
                ip(f"netns add {name}")
            except (OSError, subprocess.CalledProcessError):
                pytest.skip("network namespaces need root and iproute2")
            made.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        for number, name in enumerate(names, 1):
            ip(f"-n {name} address add 10.0.0.{number}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield [["ip", "netns", "exec", name] for name in names]
