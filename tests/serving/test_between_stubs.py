"""What a stub keeps beside Triton's tensors: time already spent, and room in shared memory."""

from mmap import mmap
from types import SimpleNamespace

import pytest

from nereid.backend import preprocessing_wait
from nereid.backend.stub_region import StubRegion
from nereid.errors import NereidError


def test_a_wait_is_taken_once_by_its_own_request_while_it_is_fresh(monkeypatch):
    table = mmap(-1, 4096)
    preprocessing_wait.note_wait(table, [5, 6], 900, 0.25)
    requests = [([5, 7], 900), ([5, 6], 800), ([5, 6], 900), ([5, 6], 900)]
    assert [preprocessing_wait.take_wait(table, *each) for each in requests] == [0, 0, 0.25, 0]
    preprocessing_wait.note_wait(table, [5, 6], 900, 0.25)
    monkeypatch.setattr(preprocessing_wait, "ENTRY_SECONDS", 0)
    assert preprocessing_wait.take_wait(table, [5, 6], 900) == 0


def test_room_that_one_reply_has_made_serves_the_next(monkeypatch):
    room, region = SimpleNamespace(f_blocks=64, f_bavail=64, f_frsize=1 << 20), StubRegion()
    monkeypatch.setattr("os.statvfs", lambda path: room)
    region.check_room(18 << 20)
    room.f_bavail = 10
    region.check_room(18 << 20)
    with pytest.raises(NereidError, match="/dev/shm"):
        region.check_room(19 << 20)
