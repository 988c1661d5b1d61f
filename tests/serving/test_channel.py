import socket
import threading
from unittest.mock import Mock

import msgspec
import pytest

from nereid.serving import channel, engine_server, protocol
from nereid.serving.channel import Channel
from nereid.serving.engine_server import EngineServer
from nereid.text.tokenizer import TokenizerData


@pytest.mark.timeout(20)
def test_a_peer_that_does_not_read_holds_up_no_sender_and_loses_nothing():
    one, other = map(Channel, socket.socketpair())
    messages = [protocol.StartupFailed(str(n) * size) for n, size in enumerate([1, 3 << 20, 1] * 3)]
    for _ in range(2):
        for message in messages:
            one.send(message)
        assert [other.receive() for _ in messages] == messages


@pytest.mark.timeout(60)
def test_a_peer_that_leaves_too_much_unread_is_cut_off_and_sees_no_gap(monkeypatch):
    monkeypatch.setattr(channel, "MAX_BACKLOG_BYTES", 4 << 20)
    one, other = map(Channel, socket.socketpair())
    messages = [protocol.StartupFailed(str(n % 10) * 100_000) for n in range(200)]
    for message in messages:
        engine_server._send(one, message)
        assert one.backlog_bytes < 5 << 20
    received = []
    with pytest.raises(EOFError):
        received.extend(other.receive() for _ in messages)
    assert received == messages[: len(received)]


def test_a_peer_that_has_gone_is_an_error():
    one, other = map(Channel, socket.socketpair())
    other.shutdown()
    with pytest.raises(EOFError):
        one.receive()
    with pytest.raises(BrokenPipeError):
        one.send(protocol.Ping())


@pytest.mark.timeout(20)
def test_a_peer_that_stops_in_the_middle_of_a_message_holds_up_no_server(tmp_path):
    path, pong = str(tmp_path / "socket"), protocol.Pong(is_serving=True)
    listener = socket.create_server(path, family=socket.AF_UNIX)
    ends = [socket.socket(socket.AF_UNIX) for _ in range(2)]
    for end in ends:
        end.connect(path)
    worker = Mock(
        wakeup=None, tokenizer=TokenizerData("", None, {}), is_serving=True, weights_version=0
    )
    worker.batch_size, worker.loras.adapters = 1, {}
    worker.step.return_value, worker.poll_timeout.return_value = [], None
    server = threading.Thread(target=EngineServer(worker, listener, Mock(), 1).run, daemon=True)
    server.start()
    slow, healthy = map(Channel, ends)
    for end in (slow, healthy):
        assert [end.receive() for _ in range(3)][1] == pong

    body = msgspec.msgpack.encode(protocol.Ping())
    for byte in len(body).to_bytes(4) + body:
        ends[0].send(bytes([byte]))
        healthy.send(protocol.Ping())
        assert healthy.receive() == pong
    assert slow.receive() == pong
    slow.shutdown(), healthy.shutdown()
    server.join()
