"""The gateway's end of a feed, in each order in which Triton's two streams may bring a reply."""

import asyncio
from collections import defaultdict

import msgspec
import pytest
from tritonclient.grpc import service_pb2

from nereid.feed_protocol import FeedPart
from nereid.gateway import inboxes
from nereid.gateway.feed import FeedReader
from nereid.gateway.inboxes import Inbox, UnreadParts
from nereid.gateway.workers import Workers
from nereid_client import Completion, NereidError, Overloaded, Unavailable

END = None


def part(number, text, is_last=False, stream="feed"):
    outputs = msgspec.msgpack.encode({"text_output": [text.encode()]}) if text else b""
    return stream, FeedPart("key", number, is_last, outputs)


def texts_of(*events):
    """Each event is a stream's name, and what it brings next."""

    async def run():
        queues = defaultdict(asyncio.Queue)
        feeds = iter(["feed", "renewed", "renewed again"])

        async def stream(name):
            while item := await queues[name].get():
                if isinstance(item, Exception):
                    raise item
                if isinstance(item, FeedPart):
                    packed, item = [item], service_pb2.ModelStreamInferResponse()
                    item.infer_response.raw_output_contents.append(msgspec.msgpack.encode(packed))
                yield item

        async def play():
            for name, item in events:
                await asyncio.sleep(0.001)
                queues[name].put_nowait(item)

        feed, playing = (
            FeedReader(lambda _: stream(next(feeds)), lambda key: None, UnreadParts(Workers())),
            asyncio.create_task(play()),
        )
        request = service_pb2.ModelInferRequest(parameters={"nereid_key": {"string_param": "key"}})
        reply = feed.reply(request, lambda _: stream("call"))
        async with asyncio.timeout(30):
            texts = [each.text async for each in reply]
        await playing
        return texts

    return asyncio.run(run())


@pytest.mark.parametrize("place", range(4))
def test_the_call_may_end_at_any_time(place):
    events = [part(0, "a"), part(1, ""), part(2, "b", is_last=True)]
    events.insert(place, ("call", END))
    assert texts_of(*events) == ["a", "b"]


@pytest.mark.parametrize("end", [END, Overloaded("no room for a feed")])
def test_without_a_feed_the_call_brings_the_reply(end):
    whole = Completion("ab", [], "eos", 1, 0)
    assert texts_of(("feed", end), ("call", whole), ("call", END)) == ["ab"]


@pytest.mark.parametrize(
    ("events", "error", "words"),
    [
        ([part(2, "c", is_last=True), ("call", END)], NereidError, "was lost"),
        ([("call", END), ("feed", END)], Unavailable, "ended the stream"),
        ([("feed", Unavailable("gone")), ("call", END)], Unavailable, "ended the stream"),
        ([("call", Overloaded("displaced"))], Overloaded, "displaced"),
    ],
)
def test_a_reply_that_lacks_a_part_never_ends_as_a_success(events, error, words):
    with pytest.raises(error, match=words):
        texts_of(part(0, "a"), *events)


def test_a_renewed_feeds_parts_wait_for_those_of_the_old_call(monkeypatch):
    monkeypatch.setattr("nereid.gateway.feed.RENEWAL_BYTES", 0)
    late = [part(2, "c", stream="renewed"), part(3, "d", is_last=True, stream="renewed")]
    events = [part(0, "a"), *late, ("renewed", END), ("call", END), part(1, "b"), ("feed", END)]
    assert texts_of(*events) == [*"abcd"]


def test_a_feed_that_cannot_be_renewed_goes_on(monkeypatch):
    monkeypatch.setattr("nereid.gateway.feed.RENEWAL_BYTES", 0)
    events = [part(0, "a"), ("renewed", Unavailable("stopping")), ("call", END)]
    assert texts_of(*events, part(1, "b", is_last=True)) == ["a", "b"]
    with pytest.raises(Unavailable, match="ended the stream"):
        texts_of(*events, ("feed", END))


def test_a_renewal_that_failed_is_tried_again(monkeypatch):
    monkeypatch.setattr("nereid.gateway.feed.RENEWAL_BYTES", 0)
    failed = [part(0, "a"), ("renewed", Overloaded("no room")), ("call", END)]
    retried = [part(1, "b"), ("feed", END), part(2, "c", is_last=True, stream="renewed again")]
    assert texts_of(*failed, *retried) == [*"abc"]


def test_a_reply_whose_last_part_is_lost_ends_though_the_feed_goes_on(monkeypatch):
    monkeypatch.setattr("nereid.gateway.feed.LAST_PART_SECONDS", 0.01)
    with pytest.raises(Unavailable, match="ended the stream"):
        texts_of(part(0, "a"), ("call", END))


def test_only_unread_parts_count_against_the_bound(monkeypatch):
    monkeypatch.setattr(inboxes, "MAX_UNREAD_BYTES", 5000)
    events = [part(number, "a" * 500, is_last=number == 19) for number in range(20)]
    assert len(texts_of(*events, ("call", END))) == 20
    with pytest.raises(Overloaded, match="reads too slowly"):
        texts_of(part(0, "a" * 5000))


def test_the_slowest_reader_alone_fails_at_the_bound(monkeypatch):
    monkeypatch.setattr(inboxes, "MAX_UNREAD_BYTES", 5000)
    unread, slow, quick, (_, one) = UnreadParts(Workers()), Inbox(), Inbox(), part(0, "a" * 800)
    unread.admit(slow)
    unread.admit(quick)
    assert all(unread.put(inbox, one) for inbox in [slow, slow, slow, slow, quick])
    assert not unread.put(slow, one)
    assert (slow.qsize(), type(slow.get_nowait())) == (1, Overloaded)
    assert unread.bytes_in_all_workers() == inboxes.PART_BYTES + len(one.outputs)
    assert quick.get_nowait() == one
    unread.discard(quick)
    assert unread.bytes_in_all_workers() == 0
