import socket

import pytest

from nereid.serving import protocol
from nereid.serving.channel import Channel


@pytest.mark.timeout(20)
def test_a_peer_that_does_not_read_holds_up_no_sender_and_loses_nothing():
    one, other = map(Channel, socket.socketpair())
    messages = [protocol.Failed(str(n) * size) for n, size in enumerate([1, 3 << 20, 1] * 3)]
    for _ in range(2):
        for message in messages:
            one.send(message)
        assert [other.receive() for _ in messages] == messages


def test_a_peer_that_has_gone_is_an_error():
    one, other = map(Channel, socket.socketpair())
    other.hang_up()
    with pytest.raises(EOFError):
        one.receive()
    with pytest.raises(BrokenPipeError):
        one.send(protocol.Ping())
