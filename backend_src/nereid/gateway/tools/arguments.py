"""Each way to write a call's arguments, and the rules that hold them to a tool's JSON schema.

JSON is left to llguidance. For the other ways the schema's unions, objects and strings are followed
here, and what cannot be enforced is refused by name.
"""

import re
from typing import Any

from nereid.gateway.api_error import ApiError
from nereid.gateway.tools.raw_strings import raw_string
from nereid.gateway.tools.rules import GrammarRules
from nereid.text.lark import quoted
from nereid.text.schemas import JSON_LAYOUT
from nereid_client.parsing.argument_types import Schema, as_json, referred_to, types_in
from nereid_client.parsing.literal_calls import GEMMA_QUOTE
from nereid_client.parsing.tagged_calls import Tags

ALL_TYPES = ["string", "number", "boolean", "null", "array", "object"]
PYTHON_WORDS = {"boolean": ("True", "False"), "null": ("None",)}
ANY_KEY = r"/[\w.$-]{1,64}/"
# Keywords that demand something of a value. Any other is an annotation.
DEMANDS = {
    *("$ref", "anyOf", "oneOf", "allOf", "not", "if", "type", "enum", "const"),
    *("pattern", "format", "minLength", "maxLength"),
    *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
    *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas"),
    *("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"),
}
NOT_FOLLOWED = {
    "string": {"oneOf", "not", "if"},
    "array": {"oneOf", "allOf", "not", "if", "prefixItems", "uniqueItems", "contains"},
    "object": {"anyOf", "oneOf", "allOf", "not", "if", "enum", "const", "patternProperties"}
    | {"propertyNames", "minProperties", "maxProperties", "dependentRequired", "dependentSchemas"},
}


def json_rule(rules: GrammarRules, schema: Schema) -> str:
    return rules.rule("%json " + quoted({"x-guidance": JSON_LAYOUT} | schema))


class ArgumentSyntax:
    """One way to write a call's arguments, as a grammar and as text."""

    def rule(self, rules: GrammarRules, schema: Schema) -> str:
        """A grammar expression that matches the arguments that fit the schema."""
        raise NotImplementedError

    def write(self, arguments: Any) -> str:
        return as_json(arguments)


class JsonArguments(ArgumentSyntax):
    def rule(self, rules: GrammarRules, schema: Schema) -> str:
        return json_rule(rules, schema)


class TaggedArguments(ArgumentSyntax):
    def __init__(self, tags: Tags) -> None:
        self._tags = tags

    def rule(self, rules: GrammarRules, schema: Schema) -> str:
        return TaggedValueRules(rules, schema, self._tags).members(schema)

    def write(self, arguments: Any) -> str:
        tags = self._tags
        return "".join(
            f"{tags.before_key}{key}{tags.before_value}"
            f"{value if isinstance(value, str) else as_json(value)}{tags.after_value}"
            for key, value in _items(arguments)
        )


class PythonArguments(ArgumentSyntax):
    def rule(self, rules: GrammarRules, schema: Schema) -> str:
        return PythonValueRules(rules, schema).members(schema)

    def write(self, arguments: Any) -> str:
        return ", ".join(f"{key}={as_json(value)}" for key, value in _items(arguments))


class GemmaArguments(ArgumentSyntax):
    def rule(self, rules: GrammarRules, schema: Schema) -> str:
        return f'"{{" {GemmaValueRules(rules, schema).members(schema)} "}}"'

    def write(self, arguments: Any) -> str:
        if isinstance(arguments, dict):
            return "{" + ",".join(f"{k}:{self.write(x)}" for k, x in arguments.items()) + "}"
        if isinstance(arguments, list):
            return "[" + ",".join(map(self.write, arguments)) + "]"
        is_text = isinstance(arguments, str)
        return GEMMA_QUOTE + arguments + GEMMA_QUOTE if is_text else as_json(arguments)


def _items(arguments: Any) -> Any:
    return arguments.items() if isinstance(arguments, dict) else ()


class ValueRules:
    """Writes the rules for one tool's schema. A subclass says how keys and values are spelled."""

    before_key, after_key, separator = "", "", ""
    followed_types: tuple[str, ...] = ("string",)  # a value of any other type is JSON

    def __init__(self, rules: GrammarRules, root: Schema) -> None:
        self.rules, self.root = rules, root

    def string(self, node: Schema) -> str:
        raise NotImplementedError

    def constant(self, value: Any) -> str:
        raise NotImplementedError

    def other(self, kind: str, node: Schema) -> str:
        """Matches a value other than a string. `kind` is its type, or "" if it may have several."""
        return self.json(node)

    def order(self, names: list[str]) -> list[str]:
        return names

    def members(self, node: Schema) -> str:
        """Matches an object's keys and values. Those that the schema lists come in one order."""
        rules, separator = self.rules, self.rules.literal(self.separator)
        if "$ref" in node:
            return self.members(self._target(node))
        self.refuse(node, NOT_FOLLOWED["object"])
        listed, required = node.get("properties", {}), node.get("required", [])
        unlisted = node.get("additionalProperties", True)
        if not (listed or required or unlisted is False):
            key = f"{rules.literal(self.before_key)} {ANY_KEY} {rules.literal(self.after_key)}"
            member = rules.rule(f"{key} {self.value(unlisted)}")
            return rules.rule("", f"{member} ({separator} {member})*")
        first, later = "", ""  # what may come from here on, as the first member and after one
        for name in reversed(self.order(list(dict.fromkeys([*listed, *required])))):
            key = rules.literal(self.before_key + name + self.after_key)
            rest = rules.rule(f"{key} {self.value(listed.get(name, unlisted))} {later}")
            is_optional = name not in required
            first = rules.rule(rest, *[first] * is_optional)
            later = rules.rule(f"{separator} {rest}", *[later] * is_optional)
        return first

    def value(self, given: Any) -> str:
        node = given if isinstance(given, dict) else {}
        key = id(self.root), quoted(node)
        return self.rules.recursive_rule(key, lambda: " | ".join(self._alternatives(node)))

    def json(self, node: Schema) -> str:
        if '"$ref"' in quoted(node):
            node = node | {x: self.root[x] for x in ("$defs", "definitions") if x in self.root}
        if re.search(r'"\$ref":"(?!#/(\$defs|definitions)/)', quoted(node)):
            raise ApiError("tools: in this model's calls a $ref can point only into $defs")
        return json_rule(self.rules, node)

    def json_or_python(self, node: Schema) -> str:
        """Some templates write True, False and None, and their models have learned that."""
        kinds = node.get("type", ())
        words = [x for kind, own in PYTHON_WORDS.items() if kind in kinds for x in own]
        return " | ".join([self.json(node), *map(quoted, words)])

    def refuse(self, node: Schema, keywords: set[str]) -> None:
        for keyword in sorted(node.keys() & keywords):
            raise ApiError(f"tools: {keyword} cannot be enforced there in this model's calls")

    def _alternatives(self, node: Schema) -> list[str]:
        demands = node.keys() & DEMANDS
        if demands == {"$ref"}:
            return [self.value(self._target(node))]
        if demands == {"anyOf"} or (demands == {"allOf"} and len(node["allOf"]) == 1):
            return list(map(self.value, node[demands.pop()]))
        if demands & {"const", "enum"}:
            return list(map(self.constant, [node["const"]] if "const" in node else node["enum"]))
        if (types := types_in([node], self.root)) and types.isdisjoint(self.followed_types):
            return [self.other(types.pop() if len(types) == 1 else "", node)]
        self.refuse(node, {"$ref", "anyOf"})
        kinds = node.get("type", ALL_TYPES)
        return [self._of_type(x, node) for x in ([kinds] if isinstance(kinds, str) else kinds)]

    def _of_type(self, kind: str, node: Schema) -> str:
        if kind != "string":
            return self.other(kind, node | {"type": kind})
        has_only_patterns = all(x.keys() == {"pattern"} for x in node.get("allOf", ()))
        self.refuse(node, NOT_FOLLOWED["string"] | (set() if has_only_patterns else {"allOf"}))
        return self.string(node | {"type": kind})

    def _target(self, node: Schema) -> Schema:
        if not isinstance(target := referred_to(node["$ref"], self.root), dict):
            raise ApiError(f"tools: the $ref {node['$ref']!r:.80} points to no schema")
        return target


class TaggedValueRules(ValueRules):
    """A value's rule includes its closing tag, because only that ends a string."""

    def __init__(self, rules: GrammarRules, root: Schema, tags: Tags) -> None:
        super().__init__(rules, root)
        self.before_key, self.after_key = tags.before_key, tags.before_value
        self._closer = tags.after_value

    def string(self, node: Schema) -> str:
        return self.rules.text_then(self.rules.terminal(raw_string(node)), self._closer)

    def constant(self, value: Any) -> str:
        text = value if isinstance(value, str) else as_json(value)
        return self.rules.text_then(self.rules.terminal(quoted(text)), self._closer)

    def other(self, kind: str, node: Schema) -> str:
        return f"({self.json_or_python(node)}) {self.rules.literal(self._closer)}"


class PythonValueRules(ValueRules):
    after_key, separator = "=", ", "

    def string(self, node: Schema) -> str:
        plain = self.rules.terminal(rf"""{raw_string(node)} & /[^'\\\n]*/""")
        return " | ".join([self.json(node), self.rules.terminal(f""" "'" {plain} "'" """.strip())])

    def constant(self, value: Any) -> str:
        is_plain = isinstance(value, bool | None) or (
            isinstance(value, str) and value.isidentifier()
        )
        return " | ".join(map(quoted, [as_json(value), *[repr(value)] * is_plain]))

    def other(self, kind: str, node: Schema) -> str:
        return self.json_or_python(node)


class GemmaValueRules(ValueRules):
    after_key, separator = ":", ","
    followed_types = ("string", "array", "object")

    def order(self, names: list[str]) -> list[str]:
        return sorted(names, key=str.lower)  # as its template shows them

    def string(self, node: Schema) -> str:
        return self._quoted(raw_string(node))

    def constant(self, value: Any) -> str:
        if isinstance(value, str):
            return self._quoted(quoted(value))
        return self.rules.literal(GemmaArguments().write(value))

    def other(self, kind: str, node: Schema) -> str:
        if kind == "object":
            return f'"{{" {self.members(node)} "}}"'
        if kind != "array":
            return self.json(node)
        self.refuse(node, NOT_FOLLOWED["array"])
        least, most = int(node.get("minItems", 0)), node.get("maxItems")
        item, limit = self.value(node.get("items")), "" if most is None else int(most) - 1
        more = f'("," {item}){{{max(least - 1, 0)},{limit}}}' if limit != 0 else ""
        return '"[]"' if most == 0 else f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _quoted(self, expression: str) -> str:
        text = self.rules.text_then(self.rules.terminal(expression), GEMMA_QUOTE)
        return f"{self.rules.literal(GEMMA_QUOTE)} {text}"
