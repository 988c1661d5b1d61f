"""OpenAI's shape for an error."""

import re
from typing import Any

from nereid.gateway.api_error import ApiError

# Triton names the tensor at fault. These are the fields that the caller knows.
FIELDS = {
    "text_input": "prompt",
    "input_ids": "prompt",
    "stop_words": "stop",
    "num_return_sequences": "n",
    "logit_bias_ids": "logit_bias",
    "logit_bias_weights": "logit_bias",
    "guided_decoding_guide": "the schema or grammar",
    "truncate": "truncate_prompt_tokens",
}
TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def format_error(failure: ApiError) -> tuple[int, Any]:
    message, status, code = failure.renamed(FIELDS), failure.status, failure.code
    if overflow := failure.context_overflow():
        # Agents compact their history when an error begins with these words of OpenAI's.
        reason = message.replace("set truncate", "set truncate_prompt_tokens")
        message = (
            f"This model's maximum context length is {overflow.limit} tokens. However, {reason}"
        )
        code = "context_length_exceeded"
    named = re.match(r"([\w.\[\]]+): ", message)
    kind = TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    error = {"message": message, "type": kind, "param": named and named[1], "code": code}
    return status, {"error": error}
