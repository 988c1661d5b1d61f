import pytest

from soak.run import soak
from soak.shared_memory import can_mount

pytestmark = pytest.mark.long


@pytest.mark.timeout(900)
def test_a_short_soak(tmp_path):
    figures, problems = soak(tmp_path, requests=1500, seconds=600)
    assert problems == []
    assert figures["failed_by_a_kill"] > 0
    assert figures["sent"] == figures["right"] + figures["failed_by_a_kill"]
    assert len(figures["right_by_kind"]) == 16
    assert len(figures["neighbours"]) == 8 + can_mount()
