"""What a reworded schema lets a model write, and what stays refused."""

import enum
import json
from pathlib import Path
from typing import Annotated, Literal

import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel, Field, TypeAdapter

from nereid.text.schemas import FORMATS, enforceable

BYTES = LLTokenizer("byte")


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"


class Fork(BaseModel):
    kind: Literal["fork", "knot"] = "fork"
    parts: list["Tree"] = []


class Side(enum.Enum):
    LEFT = "a.b c"


class File(BaseModel):
    format: Path


Tree = Annotated[Leaf | Fork, Field(discriminator="kind")]
TREE = TypeAdapter(Tree).json_schema()
LEAF = Leaf.model_json_schema()


def grammar(schema):
    return LLMatcher.grammar_from_json_schema(json.dumps(enforceable(json.dumps(schema))))


def allows(schema, value):
    assert LLMatcher.validate_grammar(grammar(schema)) == ""
    matcher = LLMatcher(BYTES, grammar(schema), log_level=0)
    return matcher.consume_tokens(list(json.dumps(value).encode())) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (TREE, {"kind": "knot", "parts": [{"kind": "leaf"}]}, {}),
        (TREE, {"kind": "leaf"}, {"kind": "fork", "parts": [{}]}),
        (File.model_json_schema(), {"format": "/a"}, {"format": 1}),
        (TypeAdapter(dict[Path, int]).json_schema(), {"a": 1}, {"a": "b"}),
        (TypeAdapter(dict[Side, int]).json_schema(), {"a.b c": 1}, {"axb c": 1}),
        ({"propertyNames": {"type": "string"}, "type": "object"}, {"a": 1}, 1),
        ({"type": "string", "format": "date"}, "2020-01-02", "soon"),
        ({"const": {"format": "path"}}, {"format": "path"}, {}),
        ({"type": "array", "uniqueItems": False}, [1, 1], 1),
        ({"oneOf": [{"type": "string"}, {"type": "null"}]}, None, 1),
    ],
)
def test_what_is_allowed_fits_the_original(schema, good, bad):
    assert (allows(schema, good), allows(schema, bad)) == (True, False)


@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [LEAF, LEAF]},
        {"oneOf": [{"properties": {"kind": {"const": x}}} for x in "ab"]},  # 1 fits both
        {"oneOf": [{"oneOf": [LEAF]}, {"type": "object", "additionalProperties": False}]},
        TypeAdapter(set[str]).json_schema(),
        {"propertyNames": {"maxLength": 1}},
        {"propertyNames": False},
        {"propertyNames": {"$ref": "#/nowhere"}},
        *({key: {"type": "string"}} for key in ("not", "if", "contains", "unevaluatedProperties")),
        {"dependentRequired": {"a": ["b"]}},
        {"oneOf": 1, "properties": [], "items": [1], "format": []},
    ],
)
def test_what_cannot_be_enforced_is_refused(schema):
    assert LLMatcher.validate_grammar(grammar(schema))


@pytest.mark.parametrize("name", FORMATS)
def test_the_formats_that_are_kept_are_enforced(name):
    assert not allows({"type": "string", "format": name}, "? ?")
