"""Rewrites a pattern's leading look-aheads, which llguidance lacks, as patterns of their own."""

import re

_ATOM = r"\\[^a-zA-Z0-9]|\\[dDsSwWnrt]|\[\^?(?:\\.|[^]\\])+\]|[^][\\(){}|?*+.^$]"
_ANY = r"[\s\S]*"


def without_lookaheads(pattern: str) -> list[str] | None:
    """Patterns that together match only what this one does.

    None if it has no look-ahead at its start, or one that cannot be rewritten.
    """
    if not pattern.startswith(("^(?=", "^(?!")):
        return None
    at, others = 1, []
    while pattern.startswith(("(?=", "(?!"), at):
        if (end := _group_end(pattern, at)) is None:
            return None
        inner = pattern[at + 3 : end - 1]
        for branch in [inner] if pattern[at + 2] == "=" else _branches(inner):
            other = _starting_with(branch) if pattern[at + 2] == "=" else _not_starting_with(branch)
            if other is None:
                return None
            others.append(other)
        at = end
    return [f"^{pattern[at:]}", *others]


def _starting_with(inner: str) -> str:
    is_whole = inner.endswith("$") and not inner.endswith(r"\$")
    return f"^(?:{inner[:-1]})$" if is_whole else f"^(?:{inner})"


def _not_starting_with(inner: str) -> str | None:
    """A pattern for the texts that do not start with `inner`, or None if that is too complex.

    `inner` may be a row of single characters or classes, maybe after `.*` or before `$`.
    """
    found = re.fullmatch(rf"(\.\*)?((?:{_ATOM}){{1,64}}+)(\$?)", inner)
    if not found:
        return None
    is_anywhere, atoms, is_last = found[1], re.findall(_ATOM, found[2]), found[3]
    atoms = [rf"\{x}" if x in "-&~" else x for x in atoms]  # which mean more within a class
    if not is_anywhere:
        expression = rf"[\s\S]{_ANY}" if is_last else ""
        for atom in reversed(atoms):
            expression = f"[^{atom}]{_ANY}" + (f"|[{atom}](?:{expression})?" if expression else "")
        return f"^(?:{expression})?$"
    if len(atoms) == 1:
        return f"^(?:{_ANY}[^{atoms[0]}])?$" if is_last else f"^[^{atoms[0]}]*$"
    if len(atoms) > 2 or is_last:
        return None
    first, second = atoms
    run = f"[{first}][{first}--[{second}]]*"  # after which the second would complete the pair
    return f"^(?:[^{first}]|{run}[^{first}{second}])*(?:{run})?$"


def _branches(inner: str) -> list[str]:
    """Cuts at each `|`. A piece of a group that is cut this way is then refused."""
    return re.findall(r"(?:\\.|\[(?:\\.|[^]\\])*+\]?|[^|])++", inner) or [""]


def _group_end(pattern: str, start: int) -> int | None:
    depth = 0
    for found in re.compile(r"\\.|\[(?:\\.|[^]\\])*+\]?|[()]").finditer(pattern, start):
        depth += {"(": 1, ")": -1}.get(found[0], 0)
        if not depth:
            return found.end()
    return None
