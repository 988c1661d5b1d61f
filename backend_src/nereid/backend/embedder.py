"""`embedder`: texts in, a vector for each out. Each text is a request of its own in the engine."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from nereid.backend import tensors
from nereid.backend.async_model import AsyncTritonModel
from nereid.backend.inputs import ONE_PROMPT, RequestInputs, TokenizingJob
from nereid.backend.unary_reply import UnaryReply
from nereid.engine.outputs import Output
from nereid.errors import InvalidRequest
from nereid.options import EmbeddingOptions
from nereid.serving import protocol


class Embedder(AsyncTritonModel):
    def prepare(self) -> None:
        self.tokenizer.warm_up()

    def execute(self, requests: list[Any]) -> None:
        self.accept_each(requests, self._accept)

    def _accept(self, request: Any, reply: UnaryReply) -> None:
        rows = RequestInputs(request, self.settings.max_prompt_bytes).rows()
        if not rows:
            raise InvalidRequest(ONE_PROMPT)
        options, jobs = [], []
        for index, row in enumerate(rows):
            with _naming_text(index, len(rows)):
                options.append(row.options(EmbeddingOptions, tensors.EMBEDDING_OPTIONS))
                jobs.append(row.tokens(self.tokenizer, is_padded=True))
        reply.tokenize(
            self.lanes,
            TokenizingJob(
                sum(job.size for job in jobs), partial(self._tokenized, reply, jobs, options)
            ),
            min((how.deadline_ms for how in options if how.deadline_ms), default=None),
            lambda texts: reply.submit(texts, partial(_values, texts)),
        )

    def _tokenized(
        self,
        reply: UnaryReply,
        jobs: list[TokenizingJob[list[int]]],
        options: list[EmbeddingOptions],
    ) -> list[protocol.Embed]:
        texts = []
        for index, (job, how) in enumerate(zip(jobs, options, strict=True)):
            if reply.has_ended:
                break
            with _naming_text(index, len(jobs)), self.link.heartbeat:
                texts.append(protocol.Embed(protocol.new_id(), job.run(), how))
        return texts


@contextmanager
def _naming_text(index: int, count: int) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        raise InvalidRequest(f"text {index}: {error}" if count > 1 else error) from None


def _values(texts: list[protocol.Embed], outputs: list[Output]) -> dict[str, Any]:
    return {
        "embedding": [np.frombuffer(output.embedding, np.float32) for output in outputs],
        "num_input_tokens": [[len(text.prompt)] for text in texts],
        "weights_version": [[output.weights_version] for output in outputs],
    }
