"""Nereid, an LLM generation server for Triton. These names run the engine in your own process."""

from typing import TYPE_CHECKING, Any

from nereid.errors import DeadlineExceeded, InvalidRequest, NereidError, Overloaded, StartupError

if TYPE_CHECKING:
    from nereid.llm import LLM, Completion

__all__ = [
    "LLM",
    "Completion",
    "DeadlineExceeded",
    "InvalidRequest",
    "NereidError",
    "Overloaded",
    "StartupError",
]


def __getattr__(name: str) -> Any:
    # Imported on first use: Triton's stubs and the client commands must not load torch.
    if name in ("LLM", "Completion"):
        from nereid import llm

        return getattr(llm, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
