"""`generator`'s end of a feed, when Triton cannot send."""

import sys
from importlib import import_module
from unittest.mock import Mock, patch

import pytest

from nereid.errors import Cancelled, NereidError


@pytest.fixture
def feeds():
    utilities = Mock(TritonModelException=RuntimeError)
    with patch.dict(sys.modules, triton_python_backend_utils=utilities):
        yield import_module("nereid.backend.feeds").Feeds()


def writer_on(feeds, name, sender):
    feeds.open(name, sender)
    return feeds.writer_for(name, "key")


def test_a_message_that_cannot_be_sent_fails_only_its_feeds_replies_and_says_why(feeds):
    broken, sound = Mock(**{"send.side_effect": RuntimeError("no shared memory")}), Mock()
    writers = writer_on(feeds, "broken", broken), writer_on(feeds, "sound", sound)
    for writer in writers:
        writer.send({"token_ids": [1]})
    feeds.flush()
    assert sound.send.call_count == 1
    with pytest.raises(NereidError, match="no shared memory") as failure:
        writers[0].send(None)
    assert failure.value.code == "internal"
    with pytest.raises(NereidError, match="no shared memory"):
        writer_on(feeds, "another", broken).send({"token_ids": [1]}, is_last=True)


def test_a_gateway_that_leaves_cancels_its_replies(feeds):
    writer = writer_on(feeds, "left", Mock(**{"is_cancelled.return_value": True}))
    feeds.close_unwanted(0)
    with pytest.raises(Cancelled):
        writer.send(None)
