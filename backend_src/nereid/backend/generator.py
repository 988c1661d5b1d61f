"""`generator`: token ids in, a stream of tokens out."""

from collections.abc import Callable
from functools import partial
from typing import Any

from nereid.backend import tensors
from nereid.backend.async_model import AsyncTritonModel
from nereid.backend.feeds import feed_parameters
from nereid.backend.inputs import EMPTY_IDS, RequestInputs
from nereid.backend.preprocessing_wait import take_wait
from nereid.backend.reply import Reply
from nereid.backend.responses import FINAL
from nereid.errors import InvalidRequest
from nereid.feed_protocol import FeedParameters
from nereid.logs import as_request_error
from nereid.text.images import ImageFile


class Generator(AsyncTritonModel):
    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            parameters = feed_parameters(request)
            if parameters.open_feed:
                sender = request.get_response_sender()
                self.loop.post(partial(self.loop.feeds.open, parameters.open_feed, sender))
            elif parameters.cancel:
                self.loop.post(partial(self.loop.cancel, parameters.cancel.split()))
                request.get_response_sender().send(None, FINAL)
            else:
                reply = Reply(request, self.tokenizer, self.settings.max_reply_log_probs)
                self.loop.post(partial(self._open, reply, parameters))
                self.loop.post(self.accept(request, reply))

    def _open(self, reply: Reply, parameters: FeedParameters) -> None:
        self.loop.open(reply)
        reply.feed = self.loop.feeds.writer_for(parameters, reply.id)

    def accept(self, request: Any, reply: Reply) -> Callable[[], None]:
        """Reads the request, which is valid only now, and returns the response loop's work."""
        try:
            inputs = RequestInputs(request, self.settings.max_prompt_bytes)
            reply.options, reply.delivery = inputs.parameters()
            prompt = inputs.get(tensors.INPUT_IDS)
            if not prompt:
                raise InvalidRequest(EMPTY_IDS)
            if reply.in_ensemble and (deadline_ms := reply.options.deadline_ms):
                reply.trace.arrival_time -= take_wait(self.link.shared_memory, prompt, deadline_ms)
            if (images := inputs.images(self.settings)).size:
                return partial(
                    self.lanes.enqueue, reply, images, partial(self._send, reply, prompt)
                )
            return partial(self.loop.send, reply, reply.request_for(prompt))
        except Exception as error:
            return partial(self.loop.fail, reply, as_request_error(error))

    def _send(
        self, reply: Reply, prompt: list[int], images: tuple[ImageFile, ...], conversation: str = ""
    ) -> None:
        request = reply.request_for(prompt, conversation)
        request.images = images
        self.loop.send(reply, request)
