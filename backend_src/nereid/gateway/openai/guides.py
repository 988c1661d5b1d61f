"""Turns `response_format`, `structured_outputs` and `guided_*` into guided decoding options."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from nereid.gateway.api_error import ApiError
from nereid.gateway.bodies import StrictBody, read_as
from nereid.gateway.model import guide


class NamedSchema(StrictBody):
    schema: dict[str, Any]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # ignored, since a schema is always enforced


class ResponseFormat(StrictBody):
    type: Literal["text", "json_object", "json_schema", "json", "regex"]  # the last two are TGI's
    json_schema: NamedSchema | None = None
    value: str | dict[str, Any] | None = None  # TGI's


class StructuredOutputs(StrictBody):
    json: str | dict[str, Any] | None = None
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1, max_length=16384)] | None = None
    grammar: str | None = None


def guide_options(response_format: Any, structured: Any, guided: Any) -> dict[str, Any]:
    guides = [
        *_format_guides(
            read_as(ResponseFormat, response_format or {"type": "text"}, at="response_format.")
        ),
        *_structured_guides(read_as(StructuredOutputs, structured or {}, at="structured_outputs.")),
        *_structured_guides(read_as(StructuredOutputs, guided, at="guided_")),
    ]
    if len(guides) > 1:
        raise ApiError("response_format: give one format or guide, not several")
    return guides[0] if guides else {}


def _format_guides(given: ResponseFormat) -> list[dict[str, Any]]:
    if given.type == "text":
        return []
    value = given.json_schema.schema if given.json_schema else given.value
    if value is not None:
        return [guide("regex" if given.type == "regex" else "json_schema", value)]
    if given.type != "json_object":
        needed = "json_schema" if given.type == "json_schema" else "value"
        raise ApiError(f"response_format.{needed}: it is required")
    return [guide("json", None)]


def _structured_guides(given: StructuredOutputs) -> list[dict[str, Any]]:
    literals = [msgspec.json.encode(text).decode() for text in given.choice or ()]
    guides = [
        ("json_schema", given.json),
        ("regex", given.regex),
        ("ebnf_grammar", given.grammar),
        ("ebnf_grammar", "start: " + " | ".join(literals) if literals else None),
    ]
    found = [guide(kind, value) for kind, value in guides if value is not None]
    return found + [guide("json", None)] * given.json_object
