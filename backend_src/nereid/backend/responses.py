"""Builds Triton responses."""

from typing import Any

import msgspec
import numpy as np
import triton_python_backend_utils as pb_utils
from msgspec import Struct

from nereid.backend import tensors
from nereid.backend.tensors import Delivery
from nereid.text.excerpts import Excerpt

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL

_NUMPY_TYPES = {"INT32": np.int32, "FP32": np.float32, "STRING": object}
_OUTPUT_TYPES = {
    tensor.name: _NUMPY_TYPES[tensor.type]
    for tensor in (*tensors.OUTPUTS, tensors.INPUT_IDS, tensors.NEW_MESSAGES)
}
# By name, because the stub adds TritonError to pb_utils only after it has imported the model.
_STATUS = {
    "invalid_request": "INVALID_ARG",
    "unknown_conversation": "INVALID_ARG",
    "overloaded": "UNAVAILABLE",
    "unavailable": "UNAVAILABLE",
    "cancelled": "CANCELLED",
}


class Piece(Struct, array_like=True):
    """What one response tells the client."""

    excerpt: Excerpt
    delivery: Delivery
    echoed_ids: list[int]
    finish_reason: str
    log_probs: list[float] | None
    total_log_prob: float
    input_tokens: int
    cached_tokens: int

    def token_outputs(self) -> dict[str, Any]:
        ids = self.excerpt.ids
        values: dict[str, Any] = {"output_ids": ids, "sequence_index": 0}
        if self.finish_reason:
            values["finish_reason"] = self.finish_reason.encode()
        if not self.delivery.stream:
            values["sequence_length"] = len(ids)
        if self.log_probs is not None:
            values |= {"output_log_probs": self.log_probs, "cum_log_probs": self.total_log_prob}
        if self.delivery.return_num_input_tokens:
            values |= {
                "num_input_tokens": self.input_tokens,
                "num_cached_tokens": self.cached_tokens,
            }
        if self.delivery.return_num_output_tokens:
            values["num_output_tokens"] = len(ids)
        return values


class Chunk(Struct, array_like=True):
    """From a generator to postprocessing. Without a piece it is a heartbeat."""

    request_id: str
    piece: Piece | None


def response(values: dict[str, Any]) -> Any:
    """Each output has one row, for the one sequence."""
    return pb_utils.InferenceResponse(
        [pb_utils.Tensor(name, np.array([v], _OUTPUT_TYPES[name])) for name, v in values.items()]
    )


def chunk_response(chunk: Chunk) -> Any:
    packed = np.frombuffer(msgspec.msgpack.encode(chunk), np.uint8)[None]
    return pb_utils.InferenceResponse([pb_utils.Tensor(tensors.CHUNK.name, packed)])


def error_response(code: str, message: str) -> Any:
    # The code is in the text too, because a gRPC stream carries nothing else of an error.
    status = getattr(pb_utils.TritonError, _STATUS.get(code, "INTERNAL"))
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(f"[{code}] {message}", status))
