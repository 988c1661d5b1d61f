"""A gRPC proxy in front of a real server, to give it manners without starting another."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc


@contextmanager
def relay(server, inspect, credentials=None):
    """Gives its address. `inspect` gets each request's bytes and context, and may abort it."""

    class Handler(grpc.GenericRpcHandler):
        def service(self, details):
            def forward(requests, context):
                request = next(requests)
                inspect(request, context)
                yield from channel.stream_stream(details.method)(iter([request]), timeout=60)

            return grpc.stream_stream_rpc_method_handler(forward)

    with grpc.insecure_channel(server.url) as channel, ThreadPoolExecutor(8) as threads:
        front = grpc.server(threads, [Handler()])
        if credentials:
            port = front.add_secure_port("127.0.0.1:0", credentials)
        else:
            port = front.add_insecure_port("127.0.0.1:0")
        front.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            front.stop(None).wait(10)
