"""`preprocessing`: a prompt to token ids, or a conversation's turn to checked messages.

It also describes the model, to clients that have none of its files.
"""

import hashlib
from functools import cached_property
from typing import Any

import msgspec

from nereid.backend import tensors
from nereid.backend.base_model import BaseTritonModel
from nereid.backend.inputs import RequestInputs
from nereid.backend.responses import error_response, response
from nereid.backend.telemetry import RequestTelemetry
from nereid.errors import InvalidRequest, NereidError


class Preprocessing(BaseTritonModel):
    def prepare(self) -> None:
        self.tokenizer.warm_up()
        self._telemetry = RequestTelemetry(
            self.settings
        )  # a request refused here reaches no generator

    def execute(self, requests: list[Any]) -> list[Any]:
        with self.link.heartbeat:
            return [self._answer(request) for request in requests]

    def finalize(self) -> None:
        self._telemetry.close()
        super().finalize()

    def _answer(self, request: Any) -> Any:
        wanted = list(request.requested_output_names())
        if wanted == [tensors.MODEL_CARD.name]:
            return response({tensors.MODEL_CARD.name: [[self._card()]]})
        if wanted == [tensors.VOCABULARY.name]:
            return response({tensors.VOCABULARY.name: [[self._vocabulary]]})
        inputs = RequestInputs(request, self.settings.max_prompt_bytes)
        # Only sequence_generator can tokenize a turn: the template needs the whole history.
        is_turn = tensors.INPUT_IDS.name not in wanted
        try:
            return _turn(_new_messages(inputs)) if is_turn else self._tokenized(inputs)
        except NereidError as error:
            if is_turn:
                return _turn([], str(error))
            self._telemetry.record_refusal(request, error)
            return error_response(error.code, str(error))

    def _tokenized(self, inputs: RequestInputs) -> Any:
        ids = inputs.tokens(self.tokenizer)
        if not ids:
            raise InvalidRequest("text_input: it is empty, and needs at least 1 token")
        return response({tensors.INPUT_IDS.name: [ids]})

    def _card(self) -> bytes:
        settings, data = self.settings, self.tokenizer.data
        return msgspec.json.encode(
            {
                "name": settings.served_model_name or settings.model,
                "revision": settings.revision,
                "context_length": data.context_length,
                "chat_template": data.chat_template,
                "vocabulary_digest": self._digest,
                "max_requests": settings.max_batch_size * settings.replicas + settings.max_queue,
                "has_engine": self.is_ready(),
            }
        )

    @cached_property
    def _digest(self) -> str:
        return hashlib.sha256(self.tokenizer.data.definition.encode()).hexdigest()

    @cached_property
    def _vocabulary(self) -> bytes:
        return msgspec.json.encode(self.tokenizer.vocabulary())


def _new_messages(inputs: RequestInputs) -> list[dict[str, Any]]:
    if not inputs.get(tensors.TEXT_INPUT) and inputs.get(tensors.MESSAGES) is None:
        return []
    turn = inputs.prompt()
    return [{"role": "user", "content": turn}] if isinstance(turn, str) else turn


def _turn(messages: list[dict[str, Any]], refusal: str = "") -> Any:
    return response(
        {
            tensors.NEW_MESSAGES.name: [[msgspec.json.encode(messages)]],
            tensors.REFUSAL.name: [[refusal.encode()]],
        }
    )
