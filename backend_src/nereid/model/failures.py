"""Turns what the libraries raise while a model is loaded into a message for the user."""

from collections.abc import Iterator
from contextlib import contextmanager

from nereid.errors import StartupError


@contextmanager
def blame(model: str, role: str = "model") -> Iterator[None]:
    """Turns any failure into a StartupError that names the model."""
    try:
        yield
    except Exception as cause:  # the libraries raise many types for a bad file or download
        reason = f"it has no {cause}" if isinstance(cause, KeyError) else _message(cause)
        raise StartupError(f"cannot load {role} {model!r}: {' '.join(reason.split())}") from cause


def first_line(cause: Exception) -> str:
    return _message(cause).splitlines()[0]


def _message(cause: Exception) -> str:
    return str(cause).strip() or type(cause).__name__
