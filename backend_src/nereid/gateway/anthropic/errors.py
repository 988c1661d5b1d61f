"""Anthropic's shape for an error."""

from typing import Any

from nereid.gateway.api_error import ApiError

# Triton names the tensor at fault. These are the fields that the caller knows.
FIELDS = {
    "stop_words": "stop_sequences",
    "guided_decoding_guide": "output_config.format",
    "thinking_budget": "thinking.budget_tokens",
}
TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def format_error(failure: ApiError) -> tuple[int, Any]:
    message, status = failure.renamed(FIELDS), failure.status
    if overflow := failure.context_overflow():  # in the words on which agents compact a history
        count = "far more" if overflow.tokens is None else overflow.tokens
        reason = f"{count} tokens > {overflow.limit - 1} maximum"
        message = f"prompt is too long: {message if overflow.is_in_bytes else reason}"
    kind = TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    error: dict[str, Any] = {"type": kind, "message": message}
    if message.startswith("thread: "):  # Anthropic's tool runner then sends whole histories
        error["details"] = {"error_code": "thread_unsupported_request"}
    return status, {"type": "error", "error": error}
