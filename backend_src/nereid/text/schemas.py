"""Rewords a JSON schema for llguidance. Whatever fits the result fits the original."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from nereid.text.lookaheads import without_lookaheads

Schema = dict[str, Any]

# Free whitespace lets a model write it for ever.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
FORMATS = (
    *("date-time", "time", "date", "duration", "email"),
    *("hostname", "ipv4", "ipv6", "uuid", "uri"),
)
# Keywords that hold schemas. Under any other, such as `const`, an object is data.
NAMED = ("properties", "patternProperties", "$defs", "definitions")
LISTED = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
SINGLE = ("items", "additionalItems", "additionalProperties", "propertyNames")


def enforceable(text: str) -> Any:
    """Rewords a schema. What is malformed or cannot be reworded is for llguidance to refuse."""
    root = msgspec.json.decode(text)
    nodes = list(_within(root))
    for node in nodes:
        if node.get("format") not in FORMATS:
            node.pop("format", None)  # the standard makes it a mere annotation
        if node.get("uniqueItems") is False or node.get("maxItems") in (0, 1):
            node.pop("uniqueItems", None)
        if isinstance(pattern := node.get("pattern"), str) and (
            parts := without_lookaheads(pattern)
        ):
            node["pattern"], *others = parts
            node["allOf"] = [*_list(node.get("allOf")), *({"pattern": x} for x in others)]
    if not any("$id" in node for node in nodes[1:]):  # which would change what a $ref means
        for node in nodes:
            _reword_names(node, root)
        _reword_unions([node for node in nodes if "oneOf" in node], root)
    return {"allOf": [root]} if isinstance(root, bool) else root


def without_prose(schema: Schema) -> Schema:
    """A copy without the words for the model, which are most of a tool's schema."""
    root: Schema = msgspec.json.decode(msgspec.json.encode(schema))
    for node in _within(root):
        for keyword in ("title", "description", "examples"):
            node.pop(keyword, None)
    return root


def _within(node: Any) -> Iterator[Schema]:
    if isinstance(node, dict):
        yield node
        children = [node.get(key) for key in SINGLE]
        children += [x for key in NAMED for x in _object(node.get(key)).values()]
        children += [x for key in LISTED for x in _list(node.get(key))]
        for child in children:
            yield from _within(child)


def _reword_names(node: Schema, root: Schema) -> None:
    given = node.get("propertyNames")
    names = {"type": "string"} | _resolved(given, root)
    if not (given is True or isinstance(given, dict)) or names["type"] != "string":
        return
    demands = names.keys() - {"type", "title", "description"}
    listed = _list(names.get("enum"))
    is_map = not node.keys() & {"properties", "patternProperties"}
    if demands == {"enum"} and listed and is_map and all(isinstance(x, str) for x in listed):
        pattern = f"^({'|'.join(map(re.escape, listed))})$"
        node["patternProperties"] = {pattern: node.get("additionalProperties", True)}
        node["additionalProperties"] = False
    elif demands:
        return
    del node["propertyNames"]


def _reword_unions(unions: list[Schema], root: Schema) -> None:
    """Turns `oneOf` into `anyOf`, where a required tag lets an object fit only one branch.

    All or none: narrowing a branch of a `oneOf` that stays could hide that it overlaps another.
    """
    branches = [[_leaves(x, root) for x in _list(union["oneOf"])] for union in unions]
    tags = list(map(_tag, branches))
    if None in tags or any("anyOf" in union for union in unions):
        return
    for union, own, tag in zip(unions, branches, tags, strict=True):
        union["anyOf"] = union.pop("oneOf")
        union.pop("discriminator", None)  # llguidance cannot recurse past an unknown keyword
        for leaf in (leaf for leaves in own for leaf in leaves):
            if tag not in (required := _list(leaf.get("required"))):
                leaf["required"] = [*required, tag]


def _leaves(branch: Any, root: Schema) -> list[Schema]:
    if inner := _list(_object(branch).get("oneOf")):
        return list({id(leaf): leaf for x in inner for leaf in _leaves(x, root)}.values())
    return [_resolved(branch, root)]


def _tag(branches: list[list[Schema]]) -> str | None:
    """A property whose listed values tell the branches apart."""
    names = _object(branches[0][0].get("properties")) if branches else {}
    return next((name for name in names if _tells_apart(name, branches)), None)


def _tells_apart(name: str, branches: list[list[Schema]]) -> bool:
    taken: set[str | int] = set()
    for leaves in branches:
        own: set[str | int] = set()
        for leaf in leaves:
            tag = _object(_object(leaf.get("properties")).get(name))
            values = [tag["const"]] if "const" in tag else _list(tag.get("enum"))
            is_tagged = values and all(isinstance(x, str | int) for x in values)
            if leaf.get("type") != "object" or not is_tagged or taken.intersection(values):
                return False
            own.update(values)
        taken |= own
    return True


def _resolved(node: Any, root: Schema) -> Schema:
    """The definition that a bare `$ref` node points to, or else the node itself."""
    node = _object(node)
    found = re.fullmatch(r"#/(\$defs|definitions)/([\w.-]+)", str(node.get("$ref")))
    target = _object(root.get(found[1])).get(found[2]) if found and len(node) == 1 else None
    return target if isinstance(target, dict) else _object(node)


def _object(value: Any) -> Schema:
    return value if isinstance(value, dict) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
