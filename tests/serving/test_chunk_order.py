import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from nereid.backend import chunk_order
from nereid.backend.chunk_order import BROKEN, ChunkOrder
from nereid.errors import NereidError


def take(order, request_id, number):
    order.end_turn(order.await_turn(request_id, number), number + 1)


def test_instances_send_in_order_whichever_gets_a_chunk_first(tmp_path):
    def instance(number):
        order = ChunkOrder(1, str(tmp_path / "table"))
        entry = order.await_turn("request", number)
        sent.append(number)
        order.end_turn(entry, number + 1)

    sent = []
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(instance, random.Random(0).sample(range(8), 8)))
    assert sent == list(range(8))


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_gap_fails_all_that_follows_it_and_no_other_request(tmp_path, monkeypatch, is_shared):
    monkeypatch.setattr(chunk_order, "PATIENCE_SECONDS", 0.02)
    order = ChunkOrder(1, str(tmp_path / "table") if is_shared else None)
    for request_id in ("lost", "whole"):
        take(order, request_id, 0)
    order.end_turn(order.await_turn("unsent", 0), BROKEN)
    for request_id, number in [("lost", 2), ("lost", 1), ("lost", 3), ("unsent", 1), ("new", 1)]:
        with pytest.raises(NereidError, match="was lost"):
            take(order, request_id, number)
    take(order, "whole", 1)


def test_requests_that_never_end_do_not_displace_one_that_goes_on(monkeypatch):
    monkeypatch.setattr(chunk_order, "SPARE_BUCKETS", 0)
    order = ChunkOrder(1)
    for number in range(100):
        take(order, "goes on", number)
        take(order, f"abandoned {number}", 0)
