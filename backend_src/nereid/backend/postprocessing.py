"""`postprocessing`: tokens to text. It keeps no state.

It is also how a cancellation gets through. Triton never tells an ensemble's running step of one,
but it does mark the requests of later steps, so this model sees it and tells the engine.
"""

import time
from contextlib import suppress
from typing import Any

import msgspec
import triton_python_backend_utils as pb_utils

from nereid.backend import tensors
from nereid.backend.base_model import BaseTritonModel
from nereid.backend.inputs import RequestInputs
from nereid.backend.responses import FINAL, Chunk, error_response, response
from nereid.errors import InvalidRequest, NereidError, Unavailable
from nereid.serving import protocol

# Triton queues chunks without limit, and a cancellation waits behind all of them.
MAX_LAG_SECONDS = 0.1


class Postprocessing(BaseTritonModel):
    _backpressure_due = 0.0

    def execute(self, requests: list[Any]) -> None:
        with self.link.heartbeat:
            for request in requests:
                try:
                    answer = self._answer(request)
                except NereidError as error:
                    answer = error_response(error.code, str(error))
                request.get_response_sender().send(answer, FINAL)

    def _answer(self, request: Any) -> Any:
        packed = pb_utils.get_input_tensor_by_name(request, tensors.CHUNK.name)
        if packed is None:
            return response({tensors.TEXT_OUTPUT.name: [self._whole_text(request).encode()]})
        try:
            chunk = msgspec.msgpack.decode(packed.as_numpy().tobytes(), type=Chunk)
        except msgspec.DecodeError:
            raise InvalidRequest("chunk: it did not come from a generator") from None
        self._report_backpressure(chunk)
        if chunk.is_probe and request.is_cancelled():
            self.link.cancel(chunk.request_id)
            return None
        payload = chunk.payload
        if payload is None:
            return None
        texts = [
            (self.tokenizer.decode(payload.prompt) if row.echoes else "")
            + row.text(self.tokenizer, payload.delivery.skip_special_tokens)
            for row in payload.rows
        ]
        values = {tensors.TEXT_OUTPUT.name: [text.encode() for text in texts]}
        return response(values | payload.token_outputs())

    def _report_backpressure(self, chunk: Chunk) -> None:
        now = time.monotonic()
        if now - chunk.sent_at > MAX_LAG_SECONDS and now >= self._backpressure_due:
            self._backpressure_due = now + protocol.BACKPRESSURE_SECONDS / 2
            with suppress(Unavailable):
                self.link.send(protocol.Backpressure())

    def _whole_text(self, request: Any) -> str:
        ids = RequestInputs(request, self.settings.max_prompt_bytes).get(tensors.TOKEN_IDS)
        if ids is None or min(ids, default=0) < 0:
            raise InvalidRequest("token_ids: expected ids of 0 or more")
        return self.tokenizer.decode(ids)
