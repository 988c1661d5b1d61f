"""Requests and responses in Triton's messages, for both clients.

Each request has a gRPC stream of its own, because the last resort in cancelling is to end that.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, get_args, get_origin, get_type_hints

import msgspec
import numpy as np
from tritonclient.grpc import service_pb2

from nereid_client import calls
from nereid_client.errors import InvalidRequest, from_message
from nereid_client.images import take_images
from nereid_client.tensors import add_array, add_input, read_arrays
from nereid_client.types import (
    Completion,
    Details,
    EmbeddingOptions,
    ModelCard,
    Options,
    Prompt,
    Token,
)

DEFAULT_URL = "127.0.0.1:8001"
LONGEST_TIMEOUT = 1e8  # gRPC takes a much longer one for a time in the past
NOT_TENSORS = ("timeout", "request_id")
ALWAYS_ASKED = {"return_num_input_tokens": True, "return_weights_version": True}
# The outputs that come once in a stream, and their fields in a Completion.
CONSTANTS = {
    "num_input_tokens": "prompt_tokens",
    "num_cached_tokens": "cached_tokens",
    "weights_version": "weights_version",
    "starts_in_thought": "starts_in_thought",
}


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
    if name not in (*NOT_TENSORS, "images")
}


def make_request(prompt: Prompt, options: Options, stream: bool, model: str = "ensemble") -> Any:
    request = new_request(model, options)
    try:
        prompt, images = take_images(prompt, options.get("images"))
    except (OSError, TypeError) as cause:
        raise InvalidRequest(f"images: {cause}") from None
    add_array(request, "images", np.array([images], object), "BYTES")
    if (name := tensor_for(prompt)) == "input_ids":
        add_input(request, name, prompt, "INT32", 1)
    else:
        add_input(request, name, prompt if isinstance(prompt, str) else as_json(prompt), "BYTES")
    add_input(request, "stream", stream, "BOOL")
    if stream:  # each tensor of a response costs CPU time at both ends
        add_input(request, "compact_stream", True, "BOOL")
    for name, value in (ALWAYS_ASKED | dict(tensor_options(options, Options))).items():
        if name not in ALWAYS_ASKED or value:
            add_input(request, name, value, *TENSOR_TYPES[name])
    return request


def metadata_request(output: str) -> Any:
    """Asks `preprocessing` about the model. Triton wants an input, even if it is not read."""
    request = make_request("", {}, False, "preprocessing")
    request.outputs.add(name=output)
    return request


def read_card(response: Any) -> ModelCard:
    return msgspec.json.decode(read_arrays(response)["model_card"].item(), type=ModelCard)


def read_vocabulary(response: Any) -> list[Token]:
    return msgspec.json.decode(read_arrays(response)["vocabulary"].item(), type=list[Token])


def ready_request(model: str | None) -> Any:
    return service_pb2.ModelReadyRequest(name=model) if model else service_pb2.ServerReadyRequest()


def update_request(name: str) -> Any:
    request = service_pb2.ModelInferRequest(model_name="update_weights")
    add_input(request, "checkpoint", name, "BYTES")
    return request


def lora_request(name: str, path: str | None, replace: bool = False) -> Any:
    """Loads an adapter or, without a path, unloads it."""
    request = service_pb2.ModelInferRequest(model_name="update_weights")
    add_input(request, "lora_name", name, "BYTES")
    if path is None:
        add_input(request, "unload", True, "BOOL")
    else:
        add_input(request, "lora_path", path, "BYTES")
        add_input(request, "load_inplace", replace, "BOOL")
    return request


def read_version(response: Any) -> int:
    return int(read_arrays(response)["weights_version"].item())


def tensor_options(options: Mapping[str, Any], known: type) -> list[tuple[str, Any]]:
    for name in options:
        if name not in known.__annotations__:
            raise InvalidRequest(f"{name}: there is no such option")
    return [(name, x) for name, x in options.items() if x is not None and name in TENSOR_TYPES]


def timeout_of(options: Options) -> float | None:
    seconds = options.get("timeout")
    if seconds is not None and not seconds > 0:
        raise InvalidRequest(f"timeout: expected seconds > 0 (given {seconds})")
    return seconds and min(seconds, LONGEST_TIMEOUT)


def checked_prompts(prompts: Iterable[Prompt], concurrency: int) -> list[Prompt]:
    if concurrency < 1:
        raise InvalidRequest(f"concurrency: expected int >= 1 (given {concurrency})")
    if isinstance(prompts, str):
        raise InvalidRequest("prompts: expected a list of prompts, not one text")
    return list(prompts)


def read_response(response: Any, earlier: Completion | None) -> Completion:
    """Turns a response into a Completion. Values that are sent only once come from `earlier`."""
    if response.error_message:
        raise from_message(response.error_message)
    arrays = read_arrays(response.infer_response)
    prompt = _prompt_scores(arrays) if "prompt_ids" in arrays else {}
    values = {name: array.tolist() for name, array in arrays.items()}
    return read_outputs(values, earlier, calls.is_last(response), **prompt)


def read_outputs(
    values: dict[str, list[Any]], earlier: Completion | None, is_last: bool, **prompt: Any
) -> Completion:
    """As `read_response`, from the response's tensors as lists, and any scores of the prompt."""
    constants = {name: getattr(earlier, field, 0) for name, field in CONSTANTS.items()}
    first, *others = [
        _completion(
            constants | {name: rows[index] for name, rows in values.items()}, prompt, is_last
        )
        for index in range(len(values["text_output"]))
    ]
    return replace(first, others=others) if others else first


def _alternatives(ids: list[list[int]], log_probs: list[list[float]]) -> list[dict[int, float]]:
    return [
        {token: log_prob for token, log_prob in zip(*place, strict=True) if token >= 0}
        for place in zip(ids, log_probs, strict=False)
    ]


def _prompt_scores(arrays: dict[str, Any]) -> dict[str, Any]:
    """Takes the prompt's scores out of the arrays. Each row repeats them, so one copy is kept."""
    names = ("prompt_ids", "prompt_log_probs", "prompt_top_ids", "prompt_top_log_probs")
    found: list[Any] = [arrays.pop(x)[0].tolist() if x in arrays else [] for x in names]
    ids, log_probs, *top = found
    return {
        "prompt_ids": ids,
        "prompt_log_probs": log_probs,
        "prompt_top_log_probs": _alternatives(*top),
    }


def _completion(row: dict[str, Any], prompt: dict[str, Any], is_last: bool) -> Completion:
    kept = slice(row.get("sequence_length"))  # the rest is padding
    tops = _alternatives(row["top_ids"][kept], row["top_log_probs"]) if "top_ids" in row else []
    return Completion(
        text=row["text_output"].decode(),
        token_ids=row.get("output_ids", [])[kept],
        finish_reason=row.get("finish_reason", b"").decode(),
        prompt_tokens=row["num_input_tokens"],
        cached_tokens=row["num_cached_tokens"],
        log_probs=row.get("output_log_probs", [])[kept],
        cum_log_prob=row.get("cum_log_probs"),
        top_log_probs=tops,
        index=row.get("sequence_index", 0),
        beam_score=row.get("beam_score"),
        details=Details(*(row[x.name] for x in fields(Details))) if "used_seed" in row else None,
        is_last=is_last,
        weights_version=row["weights_version"],
        starts_in_thought=bool(row["starts_in_thought"]),
        **prompt,
    )


def new_request(model: str, options: Mapping[str, Any]) -> Any:
    try:
        return service_pb2.ModelInferRequest(model_name=model, id=options.get("request_id"))
    except (TypeError, ValueError):
        raise InvalidRequest("request_id: expected text") from None


def tensor_for(prompt: Any) -> str:
    if isinstance(prompt, str):
        return "text_input"
    is_list = isinstance(prompt, list | tuple | np.ndarray) and len(prompt)
    return "input_ids" if is_list and isinstance(prompt[0], int | np.integer) else "messages"


def as_json(messages: Any) -> str:
    try:
        return json.dumps([dict(message) for message in messages], ensure_ascii=False)
    except (TypeError, ValueError) as cause:
        raise InvalidRequest(
            f"a prompt is text, or a list of messages or of token ids: {cause}"
        ) from None
