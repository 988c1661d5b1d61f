"""An OTLP/HTTP collector on loopback, which reads the protocol's own messages."""

import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def attributes(owner):
    return {x.key: getattr(x.value, x.value.WhichOneof("value")) for x in owner.attributes}


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies, self.spans, self.resources, self.headers = [], [], [], []
        self.is_answering = threading.Event()
        self.is_answering.set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def trace(self, trace_id):
        """Its spans by name, once the last has come."""
        spans = {span.name: span for span in self.spans if span.trace_id.hex() == trace_id}
        return spans if "request" in spans else None

    def __exit__(self, *exception):
        self.is_answering.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        assert self.path == "/v1/traces"
        collector, body = self.server, self.rfile.read(int(self.headers["content-length"]))
        collector.bodies.append(body)
        collector.is_answering.wait(60)
        collector.headers.append(self.headers)
        for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
            collector.resources.append(attributes(batch.resource))
            collector.spans += [span for scope in batch.scope_spans for span in scope.spans]
        with suppress(OSError):
            self.send_response(200)
            self.send_header("content-length", "0")
            self.end_headers()

    def log_message(self, *arguments):
        pass
