import os

import pytest

from nereid.errors import StartupError
from nereid.serving.supervised_process import SupervisedProcess
from nereid.settings import Settings
from support.server import wait_until


class Sleeper(SupervisedProcess):
    name = "sleeper"

    def __init__(self, is_healthy):
        super().__init__(Settings(stall_seconds=6))
        self.is_healthy, self.checks = is_healthy, 0

    def command(self):
        return ["sleep", "60"], dict(os.environ)

    def responds(self):
        self.checks += 1
        return self.is_healthy


def killed_between_ticks(is_healthy):
    sleeper = Sleeper(is_healthy)
    sleeper.ensure_running()
    wait_until(lambda: sleeper.checks > 1)  # so the first answer has been noted
    sleeper.process.kill()
    sleeper.process.wait()
    return sleeper


def test_a_process_that_dies_just_after_its_first_answer_is_restarted(caplog):
    assert killed_between_ticks(is_healthy=True).ensure_running() == "sleeper is starting"
    assert caplog.messages == ["sleeper died with status -9; restarting sleeper"]


def test_a_process_that_never_answered_ends_the_server():
    with pytest.raises(StartupError, match="sleeper ended with status -9"):
        killed_between_ticks(is_healthy=False).ensure_running()
