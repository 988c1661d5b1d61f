"""A JSON schema's demands on a string, as a terminal for the text without quotes or escapes."""

import re
from typing import Any

from nereid.text.lark import ANY_TEXT

_DATE = (
    r"[12][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)"
    r"|(0[13578]|1[02])-31)|20([02468][048]|[13579][26])-02-29"
)
_HOUR = r"([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_HOUR})"
_LABEL = r"[A-Za-z0-9]([A-Za-z0-9-]{0,30}[A-Za-z0-9])?"
_BYTE = r"(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_URI_TEXT = rf"([A-Za-z0-9._~:/?@!$&()*+,;=-]|%{_HEX}{{2}})*"
# Each matches the usual values of its format, and nothing that is not one.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": r"P([0-9]+[YMWD]|([0-9]+D)?T([0-9]+[HMS]|[0-9]+H[0-9]+M|[0-9]+M[0-9]+S))",
    "email": rf"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL}){{0,6}}",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": (
        rf"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}"
        rf"|({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,2}})?::({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,3}})?"
    ),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": f"[a-z][a-z0-9+.-]*:{_URI_TEXT}(#{_URI_TEXT})?",
}
# A schema's \d and \w are ASCII, and a grammar's are not.
_RESPELLED = {"/": r"\/", "\n": r"\n", "\r": r"\r", r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}


def raw_string(node: dict[str, Any]) -> str:
    """A Lark terminal for the strings that fit `node`, whose `allOf` may hold only patterns."""
    patterns = [x["pattern"] for x in (node, *node.get("allOf", ())) if "pattern" in x]
    expressions = list(map(_whole_match, patterns))
    if "format" in node:
        expressions.append(FORMATS[node["format"]])
    if node.keys() & {"minLength", "maxLength"}:
        least, most = int(node.get("minLength", 0)), node.get("maxLength")
        expressions.append(f"(?s:.{{{least},{'' if most is None else int(most)}}})")
    return " & ".join(f"/{_for_lark(x)}/" for x in expressions) or ANY_TEXT


def _whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere in the text, unless it is anchored."""
    has_start = pattern.startswith("^")
    has_end = re.search(r"(?<!\\)(\\\\)*\$\Z", pattern) is not None
    inner = pattern[has_start : len(pattern) - has_end].replace("$|^", "|")
    return f"{'' if has_start else '(?s:.*)'}(?:{inner}){'' if has_end else '(?s:.*)'}"


def _for_lark(expression: str) -> str:
    return re.sub(r"\\.|[/\n\r]", lambda found: _RESPELLED.get(found[0], found[0]), expression)
