"""`nereid serve` under torchrun, on the ranks that only compute."""

import logging
import subprocess
import time
from contextlib import suppress

from nereid.errors import StartupError
from nereid.processes import TorchrunPlace, interrupt_on_stop_signals, start_module
from nereid.settings import Settings

log = logging.getLogger(__name__)


def check_place(settings: Settings, place: TorchrunPlace) -> None:
    if settings.tensor_parallel != place.ranks:
        raise StartupError(
            f"torchrun started {place.ranks} ranks, but --tensor-parallel is "
            f"{settings.tensor_parallel}"
        )
    if settings.replicas > 1:
        raise StartupError("--replicas is for one host; under torchrun, start a server for each")


def keep_following(settings: Settings, rank: int) -> None:
    """Runs this rank and restarts it when it ends. torchrun would restart Triton along with it."""
    interrupt_on_stop_signals()
    with suppress(KeyboardInterrupt):
        while True:
            follower = start_module(
                "nereid.engine.ranks.follower", [rank], settings.as_environment()
            )
            log.info("rank %d is joining rank 0", rank)
            try:
                follower.wait()
            finally:
                # Rank 0 may be draining its requests, and ends this one when it has.
                with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
                    follower.wait(settings.drain_seconds)
                follower.kill()
            time.sleep(1)
