"""Turns a request's JSON into a struct. Whatever is not understood is refused by name."""

import codecs
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
import numpy as np

from nereid.gateway.api_error import ApiError
from nereid.text.prompts import decode_json

T = TypeVar("T")
# Parameters that the server lacks, each with the values that are accepted because they do nothing.
NoOpValues = Mapping[str, tuple[Any, ...]]

MAX_DEPTH = 64
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
# A run may hold backslashes, since some encoders escape slashes and break lines.
_BASE64_RUN = re.compile(rb"(?<![\w+/\\])[\w+/\\]{256,}+")
_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


class StrictBody(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """A part of a request's JSON in which an unknown field is refused."""


def parse_json(text: bytes, name: str = "the body") -> Any:
    if _depth(text) > MAX_DEPTH:
        raise ApiError(f"{name} is nested more than {MAX_DEPTH} deep")
    try:
        return decode_json(text.removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, UnicodeError) as cause:
        raise ApiError(f"{name} is not JSON: {cause}") from None


def parse_json_with_files(text: bytes, limit: int) -> Any:
    """Parses a body that may pass `limit` only by long runs of base64, which parse quickly."""
    in_files = sum(found.end() - found.start() for found in _BASE64_RUN.finditer(text))
    if len(text) - in_files > limit:
        message = f"the body is over the limit of {limit} bytes, even without its images"
        raise ApiError(message, 413, "body_too_large")
    return parse_json(text)


def read_as(kind: type[T], given: Any, no_op_values: NoOpValues | None = None, at: str = "") -> T:
    """Converts JSON to `kind`, taking null as unset. `at` prefixes field names in errors."""
    if not isinstance(given, dict):
        raise ApiError("the body: expected a JSON object")
    given = {name: value for name, value in given.items() if value is not None}
    for name, harmless in (no_op_values or {}).items():
        if name in given and given.pop(name) not in harmless:
            raise ApiError(f"{name}: this server does not support it", code="unsupported_parameter")
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as cause:
        raise _named(str(cause), at) from None


def _named(complaint: str, at: str) -> ApiError:
    reason, _, path = complaint.replace("`", "").replace(" | null", "").partition(" - at $.")
    if found := re.fullmatch(
        r"Object (contains unknown|missing required) field (.*)", reason, re.S
    ):
        name = at + f"{path}.{found[2]:.80}".removeprefix(".")
        if found[1] == "missing required":
            return ApiError(f"{name}: it is required")
        return ApiError(f"{name}: this server does not support it", code="unknown_parameter")
    return ApiError(f"{at}{path:.200}: {reason[0].lower()}{reason[1:200]}")


def _depth(text: bytes) -> int:
    """How deeply the JSON nests, found without parsing it, which would recurse."""
    marks = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    codes = np.frombuffer(marks, np.uint8)
    is_quoted = np.logical_xor.accumulate(codes == ord('"'))
    return int(_STEPS[codes[~is_quoted]].cumsum(dtype=np.int32).max(initial=0))
