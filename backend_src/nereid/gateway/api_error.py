"""Why a request failed, in a form that each API's routes can report."""

import logging
import re
from typing import NamedTuple

import nereid_client as client
from nereid.errors import InvalidRequest
from nereid.logs import without_message

log = logging.getLogger(__name__)

_STATUSES = {
    client.InvalidRequest: (400, "invalid_request"),
    client.Overloaded: (429, "overloaded"),
    client.Unavailable: (503, "unavailable"),
    client.DeadlineExceeded: (504, "deadline_exceeded"),
    client.Unauthorized: (502, "triton_refused_key"),  # the gateway's key, not the caller's
}


class ContextOverflow(NamedTuple):
    tokens: int | None  # None if the prompt was refused before they were all counted
    limit: int
    is_in_bytes: bool = False  # it is over --max-prompt-bytes, and so was never tokenized


class ApiError(Exception):
    def __init__(self, message: str, status: int = 400, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.message, self.status, self.code = message, status, code
        self.is_recorded = False  # True if Triton's side has already logged and counted it
        self.context_length = 0  # the model's, if the request got as far as finding it

    def renamed(self, fields: dict[str, str]) -> str:
        """The message, with the API's name for the tensor that it starts with."""
        found = re.match(r"(text \d+: )?(\w+(?:\[\d+\])?): ", self.message)
        if found and found[2] in fields:
            return f"{fields[found[2]]}: {found[1] or ''}{self.message[found.end() :]}"
        return self.message

    def context_overflow(self) -> ContextOverflow | None:
        """The prompt's length and the limit, if the server has refused it as too long."""
        if self.context_length and re.match(r"(messages|input): \d+ bytes is over", self.message):
            return ContextOverflow(None, self.context_length, is_in_bytes=True)
        found = re.match(
            r"(?:text \d+: )?the prompt has (?:(\d+) tokens, and the [\w ]+ holds"
            r"|far more tokens than the) (\d+)",
            self.message,
        )
        return (
            ContextOverflow(int(found[1]) if found[1] else None, int(found[2])) if found else None
        )

    @classmethod
    def from_exception(cls, error: Exception, request_id: str) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, client.Unavailable) and str(error).startswith("no connection"):
            return cls("no connection to Triton, which may be starting", *_STATUSES[type(error)])
        if isinstance(error, client.NereidError):
            failure = cls(str(error), *_STATUSES.get(type(error), (500, "internal")))
            failure.is_recorded = bool(error.code)
            return failure
        if isinstance(error, InvalidRequest):
            return cls(str(error))
        log.error("request %s failed in the gateway: %s", request_id, without_message(error))
        return cls(f"the gateway failed; its log tells of request {request_id}", 500, "internal")
