"""Requests and responses in Triton's messages, for both clients.

Each request has a gRPC stream of its own, because cancelling is done to a whole stream.
"""

import itertools
import json
import operator
import re
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any, get_args, get_origin, get_type_hints

import msgspec
import numpy as np
from tritonclient.grpc import service_pb2
from tritonclient.utils import deserialize_bytes_tensor, serialize_byte_tensor, triton_to_np_dtype

from nereid_client.errors import DeadlineExceeded, InvalidRequest, UnknownConversation, from_message
from nereid_client.types import (
    Completion,
    Details,
    Embedding,
    EmbeddingOptions,
    Message,
    ModelCard,
    Options,
    Prompt,
    Token,
    Turn,
)

DEFAULT_URL = "127.0.0.1:8001"
CLOSE_SECONDS = 5
TEXTS_PER_REQUEST = 64
IDS_PER_REQUEST = 1 << 16  # with their padding, unless one prompt has more
LONGEST_TIMEOUT = 1e8  # gRPC takes a much longer one for a time in the past
NOT_TENSORS = ("timeout", "request_id")
ALWAYS_ASKED = {"return_num_input_tokens": True, "return_weights_version": True}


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
    if name not in NOT_TENSORS
}
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "BOOL": lambda value: bool(operator.index(value)),
    "INT32": operator.index,
    "UINT64": operator.index,
    "FP32": float,
    "BYTES": lambda value: str.encode(json.dumps(value) if isinstance(value, dict) else value),
}


def make_request(prompt: Prompt, options: Options, stream: bool, model: str = "ensemble") -> Any:
    request = _new_request(model, options)
    if (name := _tensor_for(prompt)) == "input_ids":
        _add_input(request, name, prompt, "INT32", 1)
    else:
        _add_input(request, name, prompt if isinstance(prompt, str) else _as_json(prompt), "BYTES")
    _add_input(request, "stream", stream, "BOOL")
    for name, value in (ALWAYS_ASKED | dict(_given(options, Options))).items():
        if name not in ALWAYS_ASKED or value:
            _add_input(request, name, value, *TENSOR_TYPES[name])
    return request


def embedding_requests(prompts: Iterable[Prompt], options: EmbeddingOptions) -> Iterator[Any]:
    """To the ensemble's one step, since Triton tells a step of no cancellation.

    Take each when it is to be sent: it has what is then left of `deadline_ms`.
    """
    requests, shared = [], dict(_given(options, EmbeddingOptions))
    deadline = shared.pop("deadline_ms", None)
    for kind, run in itertools.groupby(several(prompts, 1), _tensor_for):
        for batch in _batches(run, is_padded=kind == "input_ids"):
            request = _new_request("embedder", options)
            if kind == "input_ids":
                _add_array(request, kind, _id_rows(batch), "INT32")
            else:
                _add_column(
                    request, kind, [_as_json(x) if kind == "messages" else x for x in batch]
                )
            for name, value in shared.items():
                _add_column(request, name, [value] * len(batch), TENSOR_TYPES[name][0])
            requests.append((request, len(batch)))
    started = time.monotonic()
    for at, (request, size) in enumerate(requests):
        if deadline is not None:
            left = deadline - int(1000 * (time.monotonic() - started)) if at else deadline
            if at and left < 1:  # the first is as given, for the server to check
                raise DeadlineExceeded(f"deadline_ms: {deadline} ms passed before the last input")
            _add_column(request, "deadline_ms", [left] * size, "INT32")
        yield request


@contextmanager
def numbering_from(first: int) -> Iterator[None]:
    """The server numbers a bad text within its batch, and not at all if it is alone."""
    try:
        yield
    except InvalidRequest as error:
        if not first:
            raise
        place, reason = re.findall(r"(?s)^(?:text (\d+): )?(.*)", str(error))[0]
        raise InvalidRequest(f"text {first + int(place or 0)}: {reason}") from None


def read_embeddings(response: Any) -> list[Embedding]:
    names = ("embedding", "num_input_tokens", "weights_version")
    rows = zip(*map(_arrays(response).__getitem__, names), strict=True)
    return [Embedding(row.copy(), count.item(), version.item()) for row, count, version in rows]


def question(output: str) -> Any:
    """Asks `preprocessing` about the model. Triton wants an input, even if it is not read."""
    request = make_request("", {}, False, "preprocessing")
    request.outputs.add(name=output)
    return request


def read_card(response: Any) -> ModelCard:
    return msgspec.json.decode(_arrays(response)["model_card"].item(), type=ModelCard)


def read_vocabulary(response: Any) -> list[Token]:
    return msgspec.json.decode(_arrays(response)["vocabulary"].item(), type=list[Token])


def ready_request(model: str | None) -> Any:
    return service_pb2.ModelReadyRequest(name=model) if model else service_pb2.ServerReadyRequest()


def update_request(name: str) -> Any:
    request = service_pb2.ModelInferRequest(model_name="update_weights")
    _add_input(request, "checkpoint", name, "BYTES")
    return request


def read_version(response: Any) -> int:
    return int(_arrays(response)["weights_version"].item())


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
    values = {name: array.tolist() for name, array in _arrays(response.infer_response).items()}
    is_last = response.infer_response.parameters["triton_final_response"].bool_param
    first, *others = (
        _completion({name: rows[index] for name, rows in values.items()}, is_last)
        for index in range(len(values["text_output"]))
    )
    return replace(first, others=others) if others else first


def _arrays(response: Any) -> dict[str, Any]:
    """In one pass: tritonclient's own reader searches the response again for each tensor."""
    arrays = {}
    for tensor, content in zip(response.outputs, response.raw_output_contents, strict=True):
        if (kind := tensor.datatype) == "BYTES":
            flat = deserialize_bytes_tensor(content)
        else:
            flat = np.frombuffer(content, triton_to_np_dtype(kind))
        arrays[tensor.name] = flat.reshape(tensor.shape[:])
    return arrays


def _alternatives(ids: list[list[int]], log_probs: list[list[float]]) -> list[dict[int, float]]:
    return [
        {token: log_prob for token, log_prob in zip(*place, strict=True) if token >= 0}
        for place in zip(ids, log_probs, strict=False)
    ]


def _completion(row: dict[str, Any], is_last: bool) -> Completion:
    kept = slice(row.get("sequence_length"))  # the rest is padding
    return Completion(
        text=row["text_output"].decode(),
        token_ids=row.get("output_ids", [])[kept],
        finish_reason=row.get("finish_reason", b"").decode(),
        prompt_tokens=row.get("num_input_tokens", 0),
        cached_tokens=row.get("num_cached_tokens", 0),
        log_probs=row.get("output_log_probs", [])[kept],
        cum_log_prob=row.get("cum_log_probs"),
        top_log_probs=_alternatives(row.get("top_ids", [])[kept], row.get("top_log_probs", [])),
        prompt_ids=row.get("prompt_ids", []),
        prompt_log_probs=row.get("prompt_log_probs", []),
        prompt_top_log_probs=_alternatives(
            row.get("prompt_top_ids", []), row.get("prompt_top_log_probs", [])
        ),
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

    def request(self, message: Turn, options: Options, stream: bool) -> Any:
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


def _new_request(model: str, options: Mapping[str, Any]) -> Any:
    try:
        return service_pb2.ModelInferRequest(model_name=model, id=options.get("request_id"))
    except (TypeError, ValueError):
        raise InvalidRequest("request_id: expected text") from None


def _tensor_for(prompt: Any) -> str:
    if isinstance(prompt, str):
        return "text_input"
    is_list = isinstance(prompt, list | tuple | np.ndarray) and len(prompt)
    return "input_ids" if is_list and isinstance(prompt[0], int | np.integer) else "messages"


def _batches(prompts: Iterable[Any], is_padded: bool) -> list[list[Any]]:
    batches: list[list[Any]] = []
    for prompt in prompts:
        grown = [*batches[-1], prompt] if batches else []
        padded = len(grown) * max(map(len, grown), default=0) if is_padded else 0
        if 0 < len(grown) <= TEXTS_PER_REQUEST and padded <= IDS_PER_REQUEST:
            batches[-1] = grown
        else:
            batches.append([prompt])
    return batches


def _id_rows(prompts: list[Any]) -> Any:
    rows = np.full((len(prompts), max(map(len, prompts))), -1, np.int32)
    for row, ids in zip(rows, prompts, strict=True):
        row[: len(ids)] = _as_array("input_ids", ids, "INT32", 1)
        if (least := min(ids)) < 0:  # it would pass for padding
            raise InvalidRequest(f"input_ids: {least} is below 0")
    return rows


def _as_json(messages: Any) -> str:
    try:
        return json.dumps([dict(message) for message in messages], ensure_ascii=False)
    except (TypeError, ValueError) as cause:
        raise InvalidRequest(
            f"a prompt is text, or a list of messages or of token ids: {cause}"
        ) from None


def _add_input(request: Any, name: str, value: Any, kind: str, rank: int = 0) -> None:
    _add_array(request, name, _as_array(name, value, kind, rank), kind)


def _add_column(request: Any, name: str, values: list[Any], kind: str = "BYTES") -> None:
    _add_array(request, name, _as_array(name, values, kind, 1).T, kind)


def _add_array(request: Any, name: str, array: Any, kind: str) -> None:
    if array.size:
        request.inputs.add(name=name, datatype=kind, shape=array.shape)
        content = serialize_byte_tensor(array).item() if kind == "BYTES" else array.tobytes()
        request.raw_input_contents.append(content)


def _as_array(name: str, value: Any, kind: str, rank: int) -> Any:
    dtype = triton_to_np_dtype(kind)
    try:
        if rank == 2:
            return np.array(value, dtype, ndmin=2)[None]
        items = value if rank and not isinstance(value, str) else [value]
        values = list(map(_CONVERSIONS[kind], items))
    except (TypeError, ValueError, OverflowError) as cause:
        raise InvalidRequest(f"{name}: {cause}") from None
    for item in (min(values), max(values)) if values and "INT" in kind else ():
        if not (limits := np.iinfo(dtype)).min <= item <= limits.max:
            raise InvalidRequest(f"{name}: {item} is not in {limits.min} to {limits.max}")
    # An empty word is ignored, and still replaces the model's own.
    with np.errstate(over="ignore"):  # the server refuses the infinity by name
        return np.array([values or [b""] * (kind == "BYTES")], dtype)
