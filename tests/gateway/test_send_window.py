import asyncio
import time
from unittest.mock import AsyncMock, Mock

import pytest

from nereid.gateway.admission import QueueLimit
from nereid.gateway.api_error import ApiError
from nereid.gateway.model import ServedModel
from nereid.gateway.send_window import WINDOW, SendWindow
from nereid.gateway.workers import Workers
from nereid_client import Unavailable
from support.replies import card_of


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


@pytest.mark.parametrize("answer", [None, Unavailable("no connection")], ids=["answered", "failed"])
def test_a_burst_goes_a_window_for_each_probe_and_the_urgent_first(answer):
    async def run():
        answers, sent = asyncio.Queue(), []

        async def probe():
            if error := await answers.get():
                raise error

        async def send(name, priority=0):
            await window.wait_for_turn(priority)
            sent.append(name)

        window = SendWindow(probe)
        tasks = [asyncio.create_task(send(index)) for index in range(3 * WINDOW)]
        tasks.append(asyncio.create_task(send("urgent", -1)))
        await settle()
        assert sent == list(range(WINDOW))

        tasks[WINDOW].cancel()
        answers.put_nowait(answer)
        await settle()
        assert sent[WINDOW:] == ["urgent", *range(WINDOW + 1, 2 * WINDOW)]

        answers.put_nowait(answer)
        await settle()
        assert sent[2 * WINDOW :] == list(range(2 * WINDOW, 3 * WINDOW))

    asyncio.run(run())


def test_steady_traffic_never_waits_and_makes_few_probes():
    async def run():
        probes = []

        async def probe():
            probes.append(None)

        window = SendWindow(probe)
        for _ in range(5 * WINDOW):
            with pytest.raises(StopIteration):  # it ends without being suspended
                window.wait_for_turn(0).send(None)
            await settle()
        assert len(probes) == 10

    asyncio.run(run())


def test_a_request_ends_at_its_deadline_while_it_waits_and_leaves_nothing():
    async def run():
        client = Mock(describe=AsyncMock(return_value=card_of()), generate=AsyncMock())
        client.probe = asyncio.Event().wait  # a Triton that takes nothing
        model = ServedModel(client, QueueLimit(Workers()))

        async def ask(**options):
            return [x async for x in await model.run(["a"], options, time.monotonic(), False)]

        for _ in range(WINDOW):
            await ask()
        with pytest.raises(ApiError, match="within 20 ms") as refusal:
            await asyncio.wait_for(ask(deadline_ms=20), 5)
        assert refusal.value.status == 504
        assert client.generate.await_count == WINDOW
        assert not model._send_window._waiting

    asyncio.run(run())
