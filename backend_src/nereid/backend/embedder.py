"""`embedder`: texts in, a vector for each out. Each text is a request of its own in the engine."""

from functools import partial
from typing import Any

import numpy as np

from nereid.backend import tensors
from nereid.backend.async_model import AsyncTritonModel
from nereid.backend.inputs import ONE_PROMPT, RequestInputs
from nereid.backend.unary_reply import UnaryReply
from nereid.engine.outputs import Output
from nereid.errors import InvalidRequest, NereidError
from nereid.options import EmbeddingOptions
from nereid.serving import protocol


class Embedder(AsyncTritonModel):
    def prepare(self) -> None:
        self.tokenizer.warm_up()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            reply = UnaryReply(request, self.loop)
            try:
                texts = self._read(request)
            except NereidError as error:
                reply.refuse(error)
            else:
                reply.submit(texts, partial(_values, texts))

    def _read(self, request: Any) -> list[protocol.Embed]:
        rows, texts = RequestInputs(request, self.settings.max_prompt_bytes).rows(), []
        if not rows:
            raise InvalidRequest(ONE_PROMPT)
        for index, row in enumerate(rows):
            try:
                how = row.options(EmbeddingOptions, tensors.EMBEDDING_OPTIONS)
                with self.link.heartbeat:
                    ids = row.tokens(self.tokenizer, is_padded=True)
            except InvalidRequest as error:
                raise InvalidRequest(f"text {index}: {error}" if rows[1:] else error) from None
            texts.append(protocol.Embed(protocol.new_id(), ids, how))
        return texts


def _values(texts: list[protocol.Embed], outputs: list[Output]) -> dict[str, Any]:
    return {
        "embedding": [np.frombuffer(output.embedding, np.float32) for output in outputs],
        "num_input_tokens": [[len(text.prompt)] for text in texts],
        "weights_version": [[output.weights_version] for output in outputs],
    }
