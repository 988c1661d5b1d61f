"""Builds Triton responses."""

import time
from typing import Annotated, Any

import numpy as np
import triton_python_backend_utils as pb_utils
from msgspec import Meta, Struct, field, structs
from numpy.typing import NDArray

from nereid.backend import tensors
from nereid.backend.stub_region import LARGE_BYTES, StubRegion
from nereid.backend.tensors import DeliveryOptions
from nereid.engine.outputs import Alternatives, Output
from nereid.text.excerpts import Excerpt
from nereid.text.tokenizer import Tokenizer

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
REGION = StubRegion()

_OUTPUT_TYPES = {
    tensor.name: tensor.dtype
    for tensor in (
        *tensors.OUTPUTS,
        tensors.EMBEDDING,
        tensors.INPUT_IDS,
        tensors.NEW_MESSAGES,
        tensors.REFUSAL,
        tensors.MODEL_CARD,
        tensors.VOCABULARY,
    )
}
# By name, because the stub adds TritonError to pb_utils only after it has imported the model.
_STATUS = {
    "invalid_request": "INVALID_ARG",
    "unknown_conversation": "INVALID_ARG",
    "overloaded": "UNAVAILABLE",
    "unavailable": "UNAVAILABLE",
    "deadline_exceeded": "UNAVAILABLE",  # as Triton gives its own timeouts
    "cancelled": "CANCELLED",
}


class SequenceDelta(Struct, array_like=True):
    """One sequence's share of a response."""

    output: Output
    excerpt: Excerpt
    total_log_prob: float | None
    echoes: bool  # whether its text begins with the prompt's

    def text(self, tokenizer: Tokenizer, skip_special: bool) -> str:
        excerpt = self.excerpt
        is_closed = self.output.finish_reason in ("eos", "stop") and not skip_special
        if is_closed and not tokenizer.token_bytes(excerpt.ids[-1]):
            excerpt = structs.replace(excerpt, ids=excerpt.ids[:-1])
        return excerpt.text(tokenizer, with_special=not skip_special)


class ResponsePayload(Struct, array_like=True):
    """The contents of one response, before its tokens are turned into text."""

    rows: list[SequenceDelta]
    delivery: DeliveryOptions
    num_top_log_probs: int  # to return for each token
    input_tokens: int
    prompt: list[int]  # empty unless it is echoed or scored
    starts_in_thought: bool = False

    def outputs(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """All the output tensors."""
        texts = [
            (tokenizer.decode(self.prompt) if row.echoes else "")
            + row.text(tokenizer, self.delivery.skip_special_tokens)
            for row in self.rows
        ]
        return {tensors.TEXT_OUTPUT.name: [text.encode() for text in texts]} | self.token_outputs()

    def token_outputs(self) -> dict[str, Any]:
        """The output tensors but the text, with a row for each sequence.

        Values that belong to the whole request are repeated in every row.
        """
        outputs, delivery = [row.output for row in self.rows], self.delivery
        first, lengths = outputs[0], [len(output.ids) for output in outputs]
        values: dict[str, Any] = {"output_ids": _padded([output.ids for output in outputs], -1)}
        if outputs[-1].index or not delivery.compact_stream:
            values["sequence_index"] = [output.index for output in outputs]
        if first.finish_reason:
            values["finish_reason"] = [output.finish_reason.encode() for output in outputs]
        if first.beam_score is not None:
            values["beam_score"] = [output.beam_score for output in outputs]
        if not delivery.stream:
            values["sequence_length"] = lengths
        if self.rows[0].total_log_prob is not None:
            values["output_log_probs"] = _padded([output.log_probs for output in outputs], 0)
            values["cum_log_probs"] = [row.total_log_prob for row in self.rows]
        if self.num_top_log_probs:
            top = np.stack([self._table(output.alternatives, max(lengths)) for output in outputs])
            values |= {"top_ids": top[..., 0].astype(np.int32), "top_log_probs": top[..., 1]}
        if delivery.return_num_output_tokens:
            values["num_output_tokens"] = lengths
        return values | {name: [x] * len(outputs) for name, x in self._request_outputs().items()}

    def _table(self, alternatives: list[Alternatives], length: int) -> NDArray[np.float64]:
        table = np.full((length, self.num_top_log_probs, 2), [-1.0, 0])
        for place, pairs in enumerate(alternatives):
            if pairs:
                table[place, : len(pairs)] = pairs
        return table

    def _request_outputs(self) -> dict[str, Any]:
        values: dict[str, Any] = {"starts_in_thought": True} if self.starts_in_thought else {}
        for output in (row.output for row in self.rows):
            details = output.details if self.delivery.return_details else None
            if self.delivery.return_num_input_tokens or details:
                values["num_input_tokens"] = self.input_tokens
                values["num_cached_tokens"] = output.cached_tokens
            # An empty turn never meets any weights.
            if self.delivery.return_weights_version and self.input_tokens:
                values["weights_version"] = output.weights_version
            if output.prompt_log_probs is not None:
                values["prompt_ids"] = self.prompt
                values["prompt_log_probs"] = [0, *output.prompt_log_probs]
                if self.num_top_log_probs:
                    top = self._table([[], *output.prompt_alternatives], len(self.prompt))
                    values |= {"prompt_top_ids": top[..., 0], "prompt_top_log_probs": top[..., 1]}
            if details:
                values |= structs.asdict(details)
        return values


class Chunk(Struct, array_like=True):
    """A generator's message to postprocessing. With no payload or error it is a heartbeat."""

    request_id: str
    number: Annotated[int, Meta(ge=0, lt=1 << 62)]  # from 0 in each request, so that a gap shows
    is_last: bool
    payload: ResponsePayload | None
    checks_cancel: bool  # whether postprocessing is to ask Triton if the client has left
    sent_at: float = field(default_factory=time.monotonic)
    error: tuple[str, str] | None = None  # the code and message that end the request

    def is_large_reply(self, packed_bytes: int) -> bool:
        """Whether it ends a request with a large response, whose rows all repeat the prompt."""
        if not (self.is_last and self.payload):
            return False
        return packed_bytes * (len(self.payload.rows) if self.payload.prompt else 1) > LARGE_BYTES


def response(values: dict[str, Any]) -> Any:
    """Makes a response from plain values, which get the types of the outputs that they name."""
    return response_from_arrays(
        {name: np.array(v, _OUTPUT_TYPES[name]) for name, v in values.items()}
    )


def response_from_arrays(arrays: dict[str, NDArray[Any]]) -> Any:
    size, outputs = 0, []
    for name, array in arrays.items():
        size += sum(map(len, array.flat)) if array.dtype.hasobject else array.nbytes
        outputs.append(pb_utils.Tensor(name, array))
    REGION.check_room(size)
    return pb_utils.InferenceResponse(outputs)


def chunk_response(packed: bytes) -> Any:
    REGION.check_room(len(packed))
    array = np.frombuffer(packed, np.uint8)[None]
    return pb_utils.InferenceResponse([pb_utils.Tensor(tensors.CHUNK.name, array)])


def error_response(code: str, message: str) -> Any:
    # The code is in the text too, because a gRPC stream carries nothing else of an error.
    status = getattr(pb_utils.TritonError, _STATUS.get(code, "INTERNAL"))
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(f"[{code}] {message}", status))


def _padded(rows: list[list[Any]], filler: int) -> list[list[Any]]:
    if len(rows) == 1:
        return rows
    longest = max(map(len, rows))
    return [row + [filler] * (longest - len(row)) for row in rows]
