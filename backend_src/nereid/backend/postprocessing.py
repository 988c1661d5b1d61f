"""`postprocessing`: tokens to text. Of a request it keeps only the next chunk's number.

It is also how a cancellation gets through. Triton never tells an ensemble's running step of one,
but it does mark the requests of later steps, so this model sees it and tells the engine.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import msgspec
import triton_python_backend_utils as pb_utils

from nereid.backend import tensors
from nereid.backend.base_model import BaseTritonModel
from nereid.backend.chunk_order import BROKEN, ChunkOrder
from nereid.backend.inputs import RequestInputs
from nereid.backend.responses import FINAL, Chunk, error_response, response
from nereid.errors import InvalidRequest, NereidError, Unavailable
from nereid.logs import as_request_error
from nereid.serving import protocol
from nereid.serving.variables import CHUNK_ORDER_VARIABLE

# Triton queues chunks without limit, and a cancellation waits behind all of them.
MAX_LAG_SECONDS = 0.1
_CHUNK_DECODER = msgspec.msgpack.Decoder(Chunk)


class Postprocessing(BaseTritonModel):
    _backpressure_due = 0.0

    def prepare(self) -> None:
        self._order = ChunkOrder(self.settings.max_requests, os.getenv(CHUNK_ORDER_VARIABLE))
        self._large_replies = ThreadPoolExecutor(1)

    def execute(self, requests: list[Any]) -> None:
        with self.link.heartbeat:
            for request in requests:
                sender = request.get_response_sender()
                try:
                    self._accept(request, sender)
                except Exception as cause:
                    error = as_request_error(cause)
                    sender.send(error_response(error.code, str(error)), FINAL)

    def _accept(self, request: Any, sender: Any) -> None:
        tensor = pb_utils.get_input_tensor_by_name(request, tensors.CHUNK.name)
        if tensor is None:
            text = self._whole_text(request).encode()
            sender.send(response({tensors.TEXT_OUTPUT.name: [text]}), FINAL)
            return
        packed = tensor.as_numpy().tobytes()
        try:
            chunk = _CHUNK_DECODER.decode(packed)
        except msgspec.DecodeError:
            raise InvalidRequest("chunk: it did not come from a generator") from None
        self._report_backpressure(chunk)
        is_large = chunk.is_last and chunk.is_large_reply(len(packed))
        if chunk.checks_cancel and request.is_cancelled():
            self.link.cancel(chunk.request_id)
            chunk.payload = None
        try:
            entry = self._order.await_turn(chunk.request_id, chunk.number)
        except NereidError as error:
            if chunk.error:  # the request fails either way, and this is the first cause
                self._send(chunk, sender)
            else:
                self._fail(chunk, sender, error)
            return
        next_number: int | None = BROKEN
        try:
            # Only a last chunk may take the other thread, since none can overtake it.
            if is_large:
                self._large_replies.submit(self._send_with_receipt, chunk, sender)
            if is_large or self._send(chunk, sender):
                next_number = None if chunk.is_last else chunk.number + 1
        finally:
            self._order.end_turn(entry, next_number)

    def _send_with_receipt(self, chunk: Chunk, sender: Any) -> None:
        with self.link.heartbeat:
            if self._send(chunk, sender):
                self._tell_generator(protocol.Receipt(chunk.request_id))

    def _send(self, chunk: Chunk, sender: Any) -> bool:
        try:
            answer = response(chunk.payload.outputs(self.tokenizer)) if chunk.payload else None
            sender.send(error_response(*chunk.error) if chunk.error else answer, FINAL)
        except Exception as error:
            self._fail(chunk, sender, as_request_error(error))
            return False
        return True

    def _fail(self, chunk: Chunk, sender: Any, error: NereidError) -> None:
        self._tell_generator(protocol.Receipt(chunk.request_id, str(error)))
        with suppress(pb_utils.TritonModelException):  # a send that failed has closed the sender
            sender.send(error_response(error.code, str(error)), FINAL)

    def _report_backpressure(self, chunk: Chunk) -> None:
        now = time.monotonic()
        if now - chunk.sent_at > MAX_LAG_SECONDS and now >= self._backpressure_due:
            self._backpressure_due = now + protocol.BACKPRESSURE_SECONDS / 2
            self._tell_generator(protocol.Backpressure())

    def _tell_generator(self, message: protocol.EngineMessage) -> None:
        with suppress(Unavailable):
            self.link.send(message)

    def _whole_text(self, request: Any) -> str:
        ids = RequestInputs(request, self.settings.max_prompt_bytes).get(tensors.TOKEN_IDS)
        if ids is None or min(ids, default=0) < 0:
            raise InvalidRequest("token_ids: expected ids of 0 or more")
        return self.tokenizer.decode(ids)
