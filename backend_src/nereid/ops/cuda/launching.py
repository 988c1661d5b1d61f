"""Helpers that the kernels' launches share."""

from collections.abc import Callable
from typing import Any, TypeVar

from triton.language import constexpr

Fields = TypeVar("Fields", bound=tuple[Any, ...])


def constant(fields: Fields) -> Fields:
    """Triton takes a named tuple's field as a constant only if it is marked itself."""
    make: Callable[..., Fields] = type(fields)
    return make(*map(constexpr, fields))


def clamp(value: int, least: int, most: int) -> int:
    return max(least, min(value, most))
