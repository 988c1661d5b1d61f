"""What a request can raise."""

import re

import grpc


class NereidError(Exception):
    """The base of the client's errors. It is raised itself for a fault in the server."""

    code = ""  # as the server has logged and counted it. Empty if the error arose elsewhere.


class InvalidRequest(NereidError, ValueError):
    """The request is wrong, and sending it again will fail again."""


class Overloaded(NereidError):
    """The queue or the table of conversations is full. Try again later."""


class Unavailable(NereidError):
    """The server cannot be reached, is restarting or is shutting down. Try again later."""


class DeadlineExceeded(NereidError, TimeoutError):
    """The timeout or `deadline_ms` passed. The server stops the work."""


class Unauthorized(NereidError):
    """The server asks for an API key, and was given none or another."""


class UnknownConversation(NereidError):
    """The conversation has ended or expired, and its history is gone."""


_BY_CODE = {
    "invalid_request": InvalidRequest,
    "overloaded": Overloaded,
    "unavailable": Unavailable,
    "unknown_conversation": UnknownConversation,
    "deadline_exceeded": DeadlineExceeded,
}

# Triton's own errors reach a stream as bare text.
_BY_PHRASE = {
    "must specify the START flag": UnknownConversation,
    "unknown model": Unavailable,
    "Server is stopping": Unavailable,
    "not ready": Unavailable,
    "is not healthy": Unavailable,
    "unexpected inference input": InvalidRequest,
}


def from_message(message: str) -> NereidError:
    if tagged := re.search(r"\[([a-z_]+)\] (.*)", message, re.DOTALL):
        error = _BY_CODE.get(tagged[1], NereidError)(tagged[2])
        error.code = tagged[1]
        return error
    kinds = (kind for phrase, kind in _BY_PHRASE.items() if phrase in message)
    return next(kinds, NereidError)(message)


def from_rpc(error: grpc.RpcError, url: str) -> NereidError:
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return DeadlineExceeded("the request did not finish within its timeout")
    # Triton refuses a wrong key with the status of a server that is down.
    is_restricted = (error.details() or "").startswith("This protocol is restricted")
    if is_restricted or error.code() == grpc.StatusCode.UNAUTHENTICATED:
        return Unauthorized(f"the server at {url} needs its API key: set NEREID_API_KEY")
    # A call that is not a stream carries the server's errors in its status.
    if type(known := from_message(error.details() or "")) is not NereidError:
        return known
    if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        return Unavailable(f"no connection to a server at {url}: {error.details()}")
    return NereidError(f"{error.code().name}: {error.details()}")
