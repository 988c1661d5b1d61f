"""Finds a model's files, on disk or on the Hugging Face hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.utils.tqdm import are_progress_bars_disabled

from nereid.errors import StartupError
from nereid.model.failures import first_line
from nereid.model.gguf.header import Header, read_header
from nereid.progress import Progress
from nereid.settings import user_path


class DownloadProgress(Progress):
    """The hub has one bar for the bytes received and one for those written. This hides the last."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        if options.get("desc", "").startswith("Reconstructing"):
            options["disable"] = True
        super().__init__(*arguments, **options)


def fetch(model: str, revision: str | None, patterns: list[str]) -> Path:
    path = user_path(model)
    if path.is_dir():
        return path
    if path.exists() or model.startswith(("/", ".", "~")):
        raise StartupError("it is not a folder")
    # A pattern's * would match in subfolders too. Only named chat templates lie in one.
    nested = [f"*/{pattern}" for pattern in patterns if not pattern.endswith(".jinja")]
    bar: Any = None if are_progress_bars_disabled() else DownloadProgress
    with _from_hub("folder"):
        return Path(
            huggingface_hub.snapshot_download(
                model,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns=nested,
                tqdm_class=bar,
            )
        )


def fetch_gguf(model: str, revision: str | None) -> Header:
    path, parts = user_path(model), model.split("/")
    if path.exists() or model.startswith(("/", ".", "~")) or len(parts) < 3:
        return read_header(path.name, path.with_name)

    def download(name: str) -> Path:
        repository, file = "/".join(parts[:2]), "/".join([*parts[2:-1], name])
        with _from_hub("file"):
            return Path(huggingface_hub.hf_hub_download(repository, file, revision=revision))

    return read_header(path.name, download)


@contextmanager
def _from_hub(kind: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as cause:
        raise StartupError(
            f"it is not a {kind}, and the Hugging Face hub did not provide it. Check the name and "
            f"the revision, and set HF_TOKEN if it is private or gated. ({first_line(cause)})"
        ) from cause
