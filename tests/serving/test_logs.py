import fcntl
import os

import pytest

from nereid.logs import LogWriter


@pytest.mark.timeout(60)
def test_a_log_that_is_read_again_says_how_many_lines_it_lacks():
    source, sink = os.pipe()
    fcntl.fcntl(sink, fcntl.F_SETPIPE_SZ, 1 << 16)
    writer, line = LogWriter(sink), b"a" * 999 + b"\n"
    for _ in range(2000):
        writer.write(line)
    writer.flush()
    dropped = writer.take_dropped()
    assert dropped > 800
    with os.fdopen(source, "rb") as log:
        assert {log.readline() for _ in range(2000 - dropped)} == {line}
        writer.write(b"last\n")
        rest = list(iter(log.readline, b"last\n"))
    os.close(sink)
    assert rest[-1].endswith(b"lines were dropped, as the log was not read\n")
    assert writer.take_dropped() == 0
