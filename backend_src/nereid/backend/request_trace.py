"""What logs, metrics and traces may record of a request: times and counts, never its text."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import triton_python_backend_utils as pb_utils

from nereid.backend import tensors
from nereid.engine.outputs import Details

MAX_ID_LENGTH = 128
_INPUT_NAMES = {
    tensor.name for tensor in (*tensors.PARAMETERS, *tensors.EMBEDDING_INPUTS, tensors.INPUT_IDS)
}


@dataclass(slots=True)
class RequestTrace:
    """One request's times and counts. Times are from time.monotonic, and 0 until reached."""

    id: str
    traceparent: str = ""
    arrival_time: float = field(default_factory=time.monotonic)
    scheduled_time: float = 0
    first_token_time: float = 0
    finished_time: float = 0
    last_token_times: dict[int, float] = field(default_factory=dict)  # by sequence
    priority: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    details: Details | None = None
    outcome: str = "ok"
    bad_input: str = ""

    @classmethod
    def from_request(cls, request: Any, own_id: str) -> "RequestTrace":
        """Starts a trace under the caller's request id, or under `own_id` if it gave none."""
        trace = cls(own_id)
        with suppress(UnicodeDecodeError):
            trace.id = request.request_id()[:MAX_ID_LENGTH] or own_id
        # Read apart from the options, so that a request that is refused joins its trace too.
        if tensor := pb_utils.get_input_tensor_by_name(request, "traceparent"):
            first = b"".join(tensor.as_numpy().flat[:1])
            trace.traceparent = first[:MAX_ID_LENGTH].decode("latin-1")
        return trace

    def note_error(self, code: str, message: str) -> None:
        """Keeps the code and the bad input's name, but not the message, which may quote it."""
        name = message.partition(":")[0]
        self.outcome = code
        self.bad_input = name if code == "invalid_request" and name in _INPUT_NAMES else ""
