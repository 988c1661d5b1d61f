"""What the calls of both clients share: how they start, time out and are cancelled.

Triton may crash or hang if a gRPC call is cancelled just as it gets a response, and it leaks a
cancelled call's memory. So each request has a random key. To give one up, a client sends that key
to `generator`, and reads the call to its end. It cancels the call itself only if that fails.
"""

import time
import uuid
from collections.abc import Iterable
from typing import Any

from tritonclient.grpc import service_pb2

from nereid_client.errors import DeadlineExceeded
from nereid_client.tensors import add_input

ASK_SECONDS = 10  # for the answer to a cancellation, which may queue behind a burst of requests
END_SECONDS = 2  # for the call to end after that. A router may have sent it to another server.
# gRPC's own timeout is this much later than the caller's. It stops a stream that nobody reads.
OVERTIME_SECONDS = ASK_SECONDS + END_SECONDS
MAX_KEYS = 8192  # that the server takes in one cancellation
CLOSED = "the client was closed"

# The names of Triton's two methods for inference.
UNARY, STREAM = "ModelInfer", "ModelStreamInfer"


class Deadline:
    """A caller's timeout. The client keeps it itself, since gRPC's would cancel the call."""

    def __init__(self, timeout: float | None) -> None:
        self._end = timeout and time.monotonic() + timeout
        self.grpc_timeout = timeout and timeout + OVERTIME_SECONDS

    def seconds_left(self) -> float | None:
        if self._end is not None and time.monotonic() >= self._end:
            raise DeadlineExceeded("the request did not finish within its timeout")
        return self._end and max(0, self._end - time.monotonic())

    def note(self, response: Any) -> None:
        """A caller who has been given the last part in time may take as long as it likes."""
        if not isinstance(response, service_pb2.ModelStreamInferResponse) or is_last(response):
            self._end = None


def is_last(response: Any) -> bool:
    return bool(response.infer_response.parameters["triton_final_response"].bool_param)


def infer_methods(channel: Any) -> dict[str, Any]:
    """Both methods as one request and a stream of responses, which is the same on the wire.

    A two-way call has a writer of its own, which hides the real status if the server dies.
    """
    responses = {
        UNARY: service_pb2.ModelInferResponse,
        STREAM: service_pb2.ModelStreamInferResponse,
    }
    return {
        name: channel.unary_stream(
            f"/inference.GRPCInferenceService/{name}",
            request_serializer=service_pb2.ModelInferRequest.SerializeToString,
            response_deserializer=response.FromString,
        )
        for name, response in responses.items()
    }


def key_of(request: Any) -> str:
    """The key that cancels the request. It gets one if it has none."""
    parameter = request.parameters["nereid_key"]
    parameter.string_param = parameter.string_param or uuid.uuid4().hex
    return str(parameter.string_param)


def generator_request() -> Any:
    """A request to `generator` that says what it wants in its parameters."""
    request = service_pb2.ModelInferRequest(model_name="generator")
    add_input(request, "stream", True, "BOOL")  # Triton wants an input, even if it is not read
    return request


def cancel_request(keys: Iterable[str]) -> Any:
    """Its call brings no response, unless it is refused."""
    request = generator_request()
    request.parameters["nereid_cancel"].string_param = " ".join(keys)
    return request
