"""Cuts prompts to embed into batches, and reads their vectors."""

import itertools
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from nereid_client.errors import DeadlineExceeded, InvalidRequest
from nereid_client.tensors import add_array, add_column, as_array, read_arrays
from nereid_client.types import Embedding, EmbeddingOptions, Prompt
from nereid_client.wire import (
    TENSOR_TYPES,
    as_json,
    checked_prompts,
    new_request,
    tensor_for,
    tensor_options,
)

TEXTS_PER_REQUEST = 64
IDS_PER_REQUEST = 1 << 16  # with their padding, unless one prompt has more


def requests_for(prompts: Iterable[Prompt], options: EmbeddingOptions) -> Iterator[Any]:
    """Yields a request for each batch of prompts.

    They go to `embedder` itself, since Triton tells an ensemble's step of no cancellation. Take
    each just before sending it: it carries what is then left of `deadline_ms`.
    """
    requests, shared = [], dict(tensor_options(options, EmbeddingOptions))
    deadline = shared.pop("deadline_ms", None)
    for kind, run in itertools.groupby(checked_prompts(prompts, 1), tensor_for):
        for batch in _batches(run, is_padded=kind == "input_ids"):
            request = new_request("embedder", options)
            if kind == "input_ids":
                add_array(request, kind, _id_rows(batch), "INT32")
            else:
                add_column(request, kind, [as_json(x) if kind == "messages" else x for x in batch])
            for name, value in shared.items():
                add_column(request, name, [value] * len(batch), TENSOR_TYPES[name][0])
            requests.append((request, len(batch)))
    started = time.monotonic()
    for at, (request, size) in enumerate(requests):
        if deadline is not None:
            left = deadline - int(1000 * (time.monotonic() - started)) if at else deadline
            if at and left < 1:  # the first is as given, for the server to check
                raise DeadlineExceeded(f"deadline_ms: {deadline} ms passed before the last input")
            add_column(request, "deadline_ms", [left] * size, "INT32")
        yield request


@contextmanager
def numbering_from(first: int) -> Iterator[None]:
    """Renumbers the bad text in an error by its place among all the prompts.

    The server numbers it within its batch, and not at all if it is alone.
    """
    try:
        yield
    except InvalidRequest as error:
        if not first:
            raise
        place, reason = re.findall(r"(?s)^(?:text (\d+): )?(.*)", str(error))[0]
        error.args = (f"text {first + int(place or 0)}: {reason}",)
        raise


def read(response: Any) -> list[Embedding]:
    names = ("embedding", "num_input_tokens", "weights_version")
    rows = zip(*map(read_arrays(response).__getitem__, names), strict=True)
    return [Embedding(row.copy(), count.item(), version.item()) for row, count, version in rows]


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
        row[: len(ids)] = as_array("input_ids", ids, "INT32", 1)
        if (least := min(ids)) < 0:  # it would pass for padding
            raise InvalidRequest(f"input_ids: {least} is below 0")
    return rows
