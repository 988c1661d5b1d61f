"""Requests and responses in Triton's messages, for both clients.

Each request has a gRPC stream of its own, because cancelling is done to a whole stream.
"""

import itertools
import json
import operator
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np
from tritonclient.grpc import InferResult, service_pb2
from tritonclient.utils import serialize_byte_tensor, triton_to_np_dtype

from nereid_client.errors import InvalidRequest, UnknownConversation, from_message
from nereid_client.types import (
    Completion,
    Details,
    Embedding,
    EmbeddingOptions,
    Message,
    Options,
    Prompt,
)

DEFAULT_URL = "127.0.0.1:8001"
CLOSE_SECONDS = 5
TEXTS_PER_REQUEST = 64
LONGEST_TIMEOUT = 1e8  # gRPC takes a much longer one for a time in the past
CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # gRPC's default would leave a client waiting up to two minutes for a restarted server.
    ("grpc.max_reconnect_backoff_ms", 1000),
]


def _tensor_type(name: str, hint: Any) -> tuple[str, int]:
    """Triton's name for an option's type, and how deep it is in lists."""
    hint, rank = get_args(hint)[0], 0
    while get_origin(hint) is Sequence:
        hint, rank = get_args(hint)[0], rank + 1
    names = {bool: "BOOL", int: "UINT64" if name == "seed" else "INT32", float: "FP32"}
    return names.get(hint, "BYTES"), rank


TENSOR_TYPES = {
    name: _tensor_type(name, hint)
    for name, hint in (get_type_hints(Options) | get_type_hints(EmbeddingOptions)).items()
    if name != "timeout"
}
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "BOOL": lambda value: bool(operator.index(value)),
    "INT32": operator.index,
    "UINT64": operator.index,
    "FP32": float,
    "BYTES": lambda value: str.encode(json.dumps(value) if isinstance(value, dict) else value),
}


def open_channel(api: Any, url: str, credentials: Any) -> Any:
    """`api` is grpc or grpc.aio."""
    if credentials:
        return api.secure_channel(url, credentials, CHANNEL_OPTIONS)
    return api.insecure_channel(url, CHANNEL_OPTIONS)


def make_request(prompt: Prompt, options: Options, stream: bool, model: str = "ensemble") -> Any:
    request = service_pb2.ModelInferRequest(model_name=model)
    if isinstance(prompt, str):
        _add_input(request, "text_input", prompt, "BYTES")
    else:
        _add_input(request, "messages", _as_json(prompt), "BYTES")
    _add_input(request, "stream", stream, "BOOL")
    _add_input(request, "return_num_input_tokens", True, "BOOL")
    _add_input(request, "return_weights_version", True, "BOOL")
    for name, value in _given(options, Options):
        _add_input(request, name, value, *TENSOR_TYPES[name])
    return request


def embedding_requests(prompts: Iterable[Prompt], options: EmbeddingOptions) -> list[Any]:
    """To the ensemble's one step, since Triton tells a step of no cancellation."""
    requests = []
    for is_text, run in itertools.groupby(several(prompts, 1), lambda each: isinstance(each, str)):
        texts = [prompt if is_text else _as_json(prompt) for prompt in run]
        for start in range(0, len(texts), TEXTS_PER_REQUEST):
            batch = texts[start : start + TEXTS_PER_REQUEST]
            request = service_pb2.ModelInferRequest(model_name="embedder")
            _add_input(request, "text_input" if is_text else "messages", batch, "BYTES", 1)
            for name, value in _given(options, EmbeddingOptions):
                _add_input(request, name, [value] * len(batch), TENSOR_TYPES[name][0], 1)
            for tensor in request.inputs:
                tensor.shape.reverse()  # a row for each text
            requests.append(request)
    return requests


def read_embeddings(response: Any) -> list[Embedding]:
    names = ("embedding", "num_input_tokens", "weights_version")
    rows = zip(*map(InferResult(response).as_numpy, names), strict=True)
    return [Embedding(row.copy(), count.item(), version.item()) for row, count, version in rows]


def update_request(name: str) -> Any:
    request = service_pb2.ModelInferRequest(model_name="update_weights")
    _add_input(request, "checkpoint", name, "BYTES")
    return request


def read_version(response: Any) -> int:
    return int(InferResult(response).as_numpy("weights_version").item())


def _given(options: Mapping[str, Any], known: type) -> list[tuple[str, Any]]:
    for name in options:
        if name not in known.__annotations__:
            raise InvalidRequest(f"{name}: there is no such option")
    return [(name, x) for name, x in options.items() if x is not None and name in TENSOR_TYPES]


def timeout_of(options: Options) -> float | None:
    seconds = options.get("timeout")
    if seconds is not None and not seconds > 0:
        raise InvalidRequest(f"timeout: expected seconds > 0 (given {seconds})")
    return seconds and min(seconds, LONGEST_TIMEOUT)


def several(prompts: Iterable[Prompt], concurrency: int) -> list[Prompt]:
    if concurrency < 1:
        raise InvalidRequest(f"concurrency: expected int >= 1 (given {concurrency})")
    if isinstance(prompts, str):
        raise InvalidRequest("prompts: expected a list of prompts, not one text")
    return list(prompts)


def read_response(response: Any) -> Completion:
    if response.error_message:
        raise from_message(response.error_message)
    result = InferResult(response.infer_response)

    values = {x.name: result.as_numpy(x.name).tolist() for x in response.infer_response.outputs}
    is_last = response.infer_response.parameters["triton_final_response"].bool_param
    first, *others = (
        _completion({name: rows[index] for name, rows in values.items()}, is_last)
        for index in range(len(values["text_output"]))
    )
    return replace(first, others=others) if others else first


def _completion(row: dict[str, Any], is_last: bool) -> Completion:
    kept = slice(row.get("sequence_length"))  # the rest is padding
    tops = zip(row.get("top_ids", [])[kept], row.get("top_log_probs", []), strict=False)
    return Completion(
        text=row["text_output"].decode(),
        token_ids=row.get("output_ids", [])[kept],
        finish_reason=row.get("finish_reason", b"").decode(),
        prompt_tokens=row["num_input_tokens"],
        cached_tokens=row["num_cached_tokens"],
        log_probs=row.get("output_log_probs", [])[kept],
        cum_log_prob=row.get("cum_log_probs"),
        top_log_probs=[dict(zip(ids, log_probs, strict=True)) for ids, log_probs in tops],
        prompt_ids=row.get("prompt_ids", []),
        prompt_log_probs=row.get("prompt_log_probs", []),
        index=row["sequence_index"],
        beam_score=row.get("beam_score"),
        details=Details(*(row[x.name] for x in fields(Details))) if "used_seed" in row else None,
        is_last=is_last,
        weights_version=row.get("weights_version", 0),
    )


class Turns:
    """The client's side of a conversation: which flags and messages the next turn needs."""

    def __init__(self, system: str | None) -> None:
        self.id = uuid.uuid4().hex
        self._opening = [{"role": "system", "content": system}] if system else []
        self._sent = self._closed = False
        self._completed = 0

    def request(self, message: Prompt, options: Options, stream: bool) -> Any:
        if self._closed:
            raise UnknownConversation("the conversation is closed")
        new: list[Message] = (
            [{"role": "user", "content": message}] if isinstance(message, str) else [*message]
        )
        if not new:
            raise InvalidRequest("messages: expected at least 1 message")
        self._sent = True
        # Until a turn has succeeded the history is empty, so starting again loses nothing.
        if self._completed:
            return self._request(new, options, stream)
        return self._request([*self._opening, *new], options, stream, "sequence_start")

    def note(self, part: Completion) -> Completion:
        self._completed += part.is_last
        return part

    def closing_request(self) -> Any | None:
        needed, self._closed = self._sent and not self._closed, True
        return self._request([], {}, False, "sequence_end") if needed else None

    def _request(self, new: list[Message], options: Options, stream: bool, *flags: str) -> Any:
        request = make_request(new, options, stream, "conversation")
        # The server may have finished a turn that timed out here, or whose loop was left.
        _add_input(request, "completed_turns", self._completed, "INT32")
        request.parameters["sequence_id"].string_param = self.id
        for flag in flags:
            request.parameters[flag].bool_param = True
        return request


def _as_json(messages: Any) -> str:
    try:
        return json.dumps([dict(message) for message in messages], ensure_ascii=False)
    except (TypeError, ValueError) as cause:
        raise InvalidRequest(f"a prompt is text or a list of messages: {cause}") from None


def _add_input(request: Any, name: str, value: Any, kind: str, rank: int = 0) -> None:
    try:
        array = _as_array(value, kind, rank)
    except (TypeError, ValueError) as cause:
        raise InvalidRequest(f"{name}: {cause}") from None
    if array.size:
        request.inputs.add(name=name, datatype=kind, shape=array.shape)
        content = serialize_byte_tensor(array).item() if kind == "BYTES" else array.tobytes()
        request.raw_input_contents.append(content)


def _as_array(value: Any, kind: str, rank: int) -> Any:
    dtype = triton_to_np_dtype(kind)
    if rank == 2:
        return np.array(value, dtype, ndmin=2)[None]
    items = value if rank and not isinstance(value, str) else [value]
    values = [_CONVERSIONS[kind](item) for item in items]
    for item in values if "INT" in kind else ():
        if not (limits := np.iinfo(dtype)).min <= item <= limits.max:
            raise ValueError(f"{item} is not in {limits.min} to {limits.max}")
    # An empty word is ignored, and still replaces the model's own.
    return np.array([values or [b""] * (kind == "BYTES")], dtype)
