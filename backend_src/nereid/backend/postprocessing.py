"""`postprocessing`: tokens to text. It keeps no state.

It is also how a cancellation gets through. Triton never tells an ensemble's running step of one,
but it does mark the requests of later steps, so this model sees it and tells the engine.
"""

from typing import Any

import msgspec
import triton_python_backend_utils as pb_utils

from nereid.backend import tensors
from nereid.backend.attached import AttachedModel
from nereid.backend.inputs import Inputs
from nereid.backend.responses import FINAL, Chunk, error_response, response
from nereid.errors import InvalidRequest, NereidError


class Postprocessing(AttachedModel):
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
        if request.is_cancelled():
            self.link.cancel(chunk.request_id)
            return None
        piece = chunk.piece
        if piece is None:
            return None
        texts = [
            (self.tokenizer.decode(piece.prompt) if row.echoes else "")
            + row.text(self.tokenizer, piece.delivery.skip_special_tokens)
            for row in piece.rows
        ]
        values = {tensors.TEXT_OUTPUT.name: [text.encode() for text in texts]}
        return response(values | piece.token_outputs())

    def _whole_text(self, request: Any) -> str:
        ids = Inputs(request, self.settings.max_prompt_bytes).get(tensors.TOKEN_IDS)
        if ids is None or min(ids, default=0) < 0:
            raise InvalidRequest("token_ids: expected ids of 0 or more")
        return self.tokenizer.decode(ids)
