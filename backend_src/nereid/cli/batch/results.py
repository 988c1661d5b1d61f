"""The output: a JSON object on a line for each row. docs/clients.md defines it.

Each record holds its row and the command's settings, so the file is also all that a later run
needs to go on. A release may add keys. To change a key's meaning, raise FORMAT and read both.
"""

import fcntl
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from nereid.cli.batch.rows import PromptFile, PromptRow
from nereid.errors import NereidError
from nereid_client import Completion

FORMAT = 1
# Options that change no reply, so they are not recorded, and may differ from one run to the next.
UNRECORDED = {"priority", "deadline_ms", "cache_salt", "traceparent"}
_OPENING = b'{"nereid_batch": '
_OPTIONAL = ("log_probs", "top_log_probs", "prompt_ids", "prompt_log_probs")

RowOutcome = dict[str, Any]


def success(reply: Completion) -> RowOutcome:
    outcome = _sequence(reply)
    outcome |= {"prompt_tokens": reply.prompt_tokens, "weights_version": reply.weights_version}
    return outcome | ({"others": list(map(_sequence, reply.others))} if reply.others else {})


def failure(row: PromptRow, code: str, message: str) -> RowOutcome:
    return {"error": {"code": code, "message": message, "line": row.line}}


def _sequence(reply: Completion) -> RowOutcome:
    values = {name: getattr(reply, name) for name in ("text", "finish_reason", "token_ids")}
    values |= {name: value for name in _OPTIONAL if (value := getattr(reply, name))}
    return values | ({} if reply.beam_score is None else {"beam_score": reply.beam_score})


class ResultsFile:
    """Appends a record for each row, and checks an earlier run's records before resuming."""

    def __init__(self, file: BinaryIO, name: str, settings: dict[str, Any]) -> None:
        self.done = self.failed = 0
        self._file, self._name = file, name
        self._model: str | None = None
        self._settings = {key: value for key, value in settings.items() if key not in UNRECORDED}

    def use_model(self, model: str) -> None:
        if self._model not in (None, model):
            raise self._refusal(f"it was made by {self._model!r}, and the server has {model!r}")
        self._model = model

    def add(self, row: PromptRow, outcome: RowOutcome) -> None:
        record = {"nereid_batch": FORMAT, "row": row.number, "input": row.values}
        # All ASCII, so that no reader takes a character of a reply for a line break or a command.
        line = json.dumps(record | outcome | {"model": self._model, "settings": self._settings})
        try:
            self._file.write(f"{line}\n".encode())
            self._file.flush()
        except BrokenPipeError:
            raise
        except OSError as cause:
            raise NereidError(f"cannot write to {self._name}: {cause.strerror}") from None
        self._count(outcome)

    def resume(self, prompts: PromptFile) -> None:
        """Counts the finished rows and cuts off a torn last line, if the file is this batch's.

        A file from another batch is refused, and left unchanged.
        """
        rows, end = iter(prompts), 0
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            # After a power cut, a file may end in zeros.
            text = line.removeprefix(b"\xef\xbb\xbf").rstrip(b"\0").strip()
            if not line.endswith(b"\n") and _OPENING.startswith(text[: len(_OPENING)]):
                break  # a run was killed while it wrote this
            if text and (fault := self._check(text, next(rows, None), prompts.name)):
                raise self._refusal(f"its line {number} {fault}")
            if line.endswith(b"\n"):
                end += len(line)
            elif text:  # a whole record that some tool wrote again, in its own way
                end += len(line) + self._file.write(b"\n")
        self._file.truncate(end)

    def _check(self, text: bytes, row: PromptRow | None, source: str) -> str:
        try:
            record = json.loads(text)
            if record["nereid_batch"] != FORMAT:
                return f"is in format {record['nereid_batch']!r:.20}, and this release has {FORMAT}"
            made_from, settings = (record["row"], record["input"]), dict(record["settings"])
            self._model = record["model"]
        except (ValueError, TypeError, KeyError, RecursionError):
            return "is not a record of a batch"
        if row is None:
            return f"has no row in {source}, which is shorter"
        if made_from != (row.number, row.values):
            return f"was not made from line {row.line} of {source}"
        for name in sorted(settings.keys() | self._settings.keys()):
            then, now = settings.get(name), self._settings.get(name)
            if then != now:
                return f"was made with {name!r} {_shown(then)}, and now it is {_shown(now)}"
        self._count(record)
        return ""

    def _refusal(self, reason: str) -> NereidError:
        advice = "Name another --output, or delete this one to start again."
        return NereidError(f"cannot resume {self._name}: {reason}. {advice}")

    def _count(self, outcome: RowOutcome) -> None:
        self.done += 1
        self.failed += "error" in outcome


def _shown(value: Any) -> str:
    return "unset" if value is None else f"{value!r:.60}"


@contextmanager
def open_results(
    name: str | None, prompts: PromptFile, settings: dict[str, Any]
) -> Iterator[ResultsFile]:
    if name in (None, "-"):
        yield ResultsFile(sys.stdout.buffer, "standard output", settings)
        return
    path = Path(str(name))
    if path.exists() and not path.is_file():
        raise NereidError(f"{path} is not a regular file; without --output, results are printed")
    try:
        with path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            results = ResultsFile(file, str(path), settings)
            results.resume(prompts)
            yield results
    except BlockingIOError:
        raise NereidError(f"another run is writing to {path}") from None
    except OSError as cause:
        raise NereidError(f"cannot write to {path}: {cause.strerror}") from None
