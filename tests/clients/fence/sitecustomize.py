"""Python loads this into each client. It stops, and notes, any contact but with the test's server.

It sees Python's sockets only. gRPC and perf_analyzer open their own, to the address they are given.
"""

import os
import sys
from pathlib import Path

HOST, PORTS = "127.0.0.1", os.environ["FENCE_PORTS"].split()


def check(event, arguments):
    if event in ("socket.connect", "socket.sendto"):
        address = arguments[1]
    elif event == "socket.getaddrinfo":
        address = arguments[:2]
    else:
        return
    if address[0] not in (HOST, HOST.encode()) or str(address[1]) not in PORTS:
        with Path(os.environ["FENCE_LOG"]).open("a") as log:
            print(address, file=log)
        raise PermissionError(f"{address} is not the test's server")


sys.addaudithook(check)
