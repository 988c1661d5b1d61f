"""`generator`: token ids in, a stream of tokens out."""

from collections.abc import Callable
from functools import partial
from typing import Any

from nereid.backend import tensors
from nereid.backend.async_model import AsyncTritonModel
from nereid.backend.cancel_keys import KeyParameters, key_parameters
from nereid.backend.feeds import feed_parameters
from nereid.backend.inputs import EMPTY_IDS, RequestInputs
from nereid.backend.preprocessing_wait import take_wait
from nereid.backend.reply import Reply
from nereid.backend.responses import FINAL, error_response
from nereid.errors import InvalidRequest
from nereid.logs import as_request_error
from nereid.text.images import ImageFile


class Generator(AsyncTritonModel):
    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            keys, feed = key_parameters(request), feed_parameters(request)
            if keys.cancel:
                self._cancel(keys, request.get_response_sender())
            elif feed.open_feed or feed.renew_feed:
                take = self.loop.feeds.open if feed.open_feed else self.loop.feeds.renew
                self.loop.post(partial(take, keys.key, request.get_response_sender()))
            else:
                reply = Reply(request, self.tokenizer, self.settings.max_reply_log_probs)
                self.loop.post(partial(self._open, reply, feed.feed))
                self.loop.post(self.accept(request, reply))

    def _cancel(self, parameters: KeyParameters, sender: Any) -> None:
        try:
            keys = parameters.keys_to_cancel()
        except InvalidRequest as error:
            sender.send(error_response(error.code, str(error)), FINAL)
        else:
            self.loop.post(partial(self.loop.cancel_everywhere, keys))
            sender.send(None, FINAL)

    def _open(self, reply: Reply, feed_key: str) -> None:
        reply.feed = self.loop.feeds.writer_for(feed_key, reply.key)
        self.loop.open(reply)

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
