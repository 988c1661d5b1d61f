"""Gives an argument its type from the tool's schema, where the model's form does not show it."""

import json
import re
from contextlib import suppress
from typing import Any

import msgspec

Schema = dict[str, Any]

PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def types_of(name: str, parameters: Schema) -> set[str]:
    """The JSON types that an argument may have, or none if the schema does not say."""
    objects = [x.get("properties") for x in _alternatives([parameters], parameters)]
    return types_in([x[name] for x in objects if isinstance(x, dict) and name in x], parameters)


def types_in(nodes: list[Any], root: Schema) -> set[str]:
    types: set[str] = set()
    for node in _alternatives(nodes, root):
        types.update(x for x in _listed(node.get("type")) if isinstance(x, str))
        values = [node["const"]] if "const" in node else _listed(node.get("enum"))
        types.update(_TYPE_NAMES.get(type(value), "string") for value in values)
        if node.get("nullable") is True:
            types.add("null")
    return {"number" if x == "integer" else x for x in types}


def from_text(text: str, types: set[str]) -> Any:
    """The value of an argument that was written bare. What fits no other type stays text."""
    with suppress(msgspec.DecodeError, RecursionError, UnicodeError):
        value = msgspec.json.decode(PYTHON_CONSTANTS.get(text.strip(), text))
        is_allowed = _TYPE_NAMES[type(value)] in types or "string" not in types
        if is_allowed and not isinstance(value, str):
            return value
    return text


def retyped(value: Any, types: set[str]) -> Any:
    """Corrects a value that was written with quotes that it should lack, or the reverse."""
    if isinstance(value, str) and types and "string" not in types:
        return from_text(value, types)
    return str(value) if type(value) in (int, float) and types == {"string"} else value


def as_json(value: Any) -> str:
    """JSON with non-ASCII text as it is, except half a surrogate pair, which has no UTF-8."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    return text.encode(errors="backslashreplace").decode()


def referred_to(reference: Any, root: Schema) -> Any:
    """What a `$ref` within the same schema points to, or None."""
    if not (isinstance(reference, str) and re.match(r"#(/|\Z)", reference)):
        return None
    node: Any = root
    for key in reference.split("/")[1:]:
        key = key.replace("~1", "/").replace("~0", "~")
        node = node.get(key) if isinstance(node, dict) else None
    return node


def _alternatives(nodes: list[Any], root: Schema) -> list[Schema]:
    """These schemas, and all that they refer to or combine."""
    found: dict[int, Schema] = {}
    while nodes:
        if isinstance(node := nodes.pop(), dict) and id(node) not in found:
            found[id(node)] = node
            nodes.append(referred_to(node.get("$ref"), root))
            nodes += [x for key in ("anyOf", "oneOf", "allOf") for x in _listed(node.get(key))]
    return list(found.values())


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
