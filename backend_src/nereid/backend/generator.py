"""`generator`: token ids in, a stream of tokens out."""

from collections.abc import Callable
from functools import partial
from typing import Any

from nereid.backend import tensors
from nereid.backend.arrival import take_wait
from nereid.backend.async_model import AsyncTritonModel
from nereid.backend.inputs import RequestInputs
from nereid.backend.reply import Reply
from nereid.errors import InvalidRequest
from nereid.logs import as_request_error


class Generator(AsyncTritonModel):
    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            reply = Reply(request, self.tokenizer, self.settings.max_reply_log_probs)
            self.loop.post(partial(self.loop.open, reply))
            self.loop.post(self.accept(request, reply))

    def accept(self, request: Any, reply: Reply) -> Callable[[], None]:
        """Reads the request, which is valid only now, and returns the response loop's work."""
        try:
            inputs = RequestInputs(request, self.settings.max_prompt_bytes)
            reply.options, reply.delivery = inputs.parameters()
            prompt = inputs.get(tensors.INPUT_IDS)
            if not prompt:
                raise InvalidRequest("input_ids: expected at least 1 token")
            if reply.in_ensemble and reply.options.deadline_ms:
                reply.trace.arrival_time -= take_wait(prompt, reply.options.deadline_ms)
            return partial(self.loop.send, reply, reply.request_for(prompt))
        except Exception as error:
            return partial(self.loop.fail, reply, as_request_error(error))
