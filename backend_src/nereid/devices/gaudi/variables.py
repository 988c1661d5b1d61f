"""The variables of TGI on Gaudi, as defaults for our own settings."""

import os
from collections.abc import Callable
from typing import Any

from msgspec import structs

from nereid.declared import build
from nereid.errors import StartupError
from nereid.settings import Settings


def flag(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise StartupError("expected true or false")
    return text.lower() in ("true", "1")


# Each variable's setting, and what its text means there.
VARIABLES: dict[str, tuple[str, Callable[[str], Any]]] = {
    "BATCH_BUCKET_SIZE": ("batch_bucket", str),
    "PREFILL_BATCH_BUCKET_SIZE": ("prefill_batch_bucket", str),
    "PAD_SEQUENCE_TO_MULTIPLE_OF": ("prompt_bucket", str),
    "MAX_TOTAL_TOKENS": ("context_length", str),
    "ENABLE_HPU_GRAPH": ("graphs", lambda text: "auto" if flag(text) else "off"),
    "LIMIT_HPU_GRAPH": ("graph_prompts", lambda text: not flag(text)),
    "WARMUP_ENABLED": ("warmup_seconds", lambda text: Settings().warmup_seconds * flag(text)),
    "DBG_TRACE_FILENAME": ("step_trace", str),
    "PROF_WAITSTEP": ("profile_wait", str),
    "PROF_WARMUPSTEP": ("profile_warmup", str),
    "PROF_STEP": ("profile_steps", str),
    "PROF_RANKS": ("profile_ranks", lambda text: text.replace(" ", "")),
    "PROF_RECORD_SHAPES": ("profile_shapes", flag),
    "PROF_PATH": ("profile_dir", str),
}
# As in TGI, these say nothing of torch.compile.
LAZY_ONLY = ("ENABLE_HPU_GRAPH", "LIMIT_HPU_GRAPH")


def with_tgi_defaults(settings: Settings, is_lazy: bool) -> Settings:
    """A variable replaces only a setting that is at its default. An empty one counts as unset."""
    for variable, (name, read) in VARIABLES.items():
        if not (text := os.environ.get(variable)):
            continue
        try:
            value = getattr(build(Settings, {name: read(text)}, StartupError), name)
        except StartupError as cause:
            raise StartupError(f"{variable}={text}: {cause}") from None
        is_default = getattr(settings, name) == getattr(Settings(), name)
        if is_default and (is_lazy or variable not in LAZY_ONLY):
            settings = structs.replace(settings, **{name: value})
    return settings
