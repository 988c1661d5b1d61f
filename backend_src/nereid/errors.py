"""Errors whose message is meant for the user. `code` is how a client tells them apart."""


class NereidError(Exception):
    code = "internal"


class StartupError(NereidError):
    """The settings, the model or the machine do not allow serving."""

    code = "startup"


class InvalidRequest(NereidError, ValueError):
    """Sending the same request again will fail again."""

    code = "invalid_request"


class Overloaded(NereidError):
    """A queue or a table is full."""

    code = "overloaded"


class Unavailable(NereidError):
    """The engine is restarting or shutting down."""

    code = "unavailable"


class UnknownConversation(NereidError):
    """The conversation has ended or expired, or never began."""

    code = "unknown_conversation"


class DeadlineExceeded(NereidError):
    """The request's own time limit passed."""

    code = "deadline_exceeded"


class Cancelled(NereidError):
    code = "cancelled"
