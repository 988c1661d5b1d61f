"""`preprocessing`: a prompt to token ids, or a conversation's turn to checked messages."""

from typing import Any

import msgspec

from nereid.backend import tensors
from nereid.backend.attached import AttachedModel
from nereid.backend.inputs import Inputs
from nereid.backend.responses import error_response, response
from nereid.errors import InvalidRequest, NereidError


class Preprocessing(AttachedModel):
    def prepare(self) -> None:
        self.tokenizer.warm_up()

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        inputs = Inputs(request, self.settings.max_prompt_bytes)
        # Only sequence_generator can tokenize a turn: the template needs the whole history.
        is_turn = tensors.INPUT_IDS.name not in request.requested_output_names()
        try:
            return _turn(_new_messages(inputs)) if is_turn else self._tokenized(inputs)
        except NereidError as error:
            return _turn([], str(error)) if is_turn else error_response(error.code, str(error))

    def _tokenized(self, inputs: Inputs) -> Any:
        ids = self.tokenizer.encode(inputs.prompt(), inputs.prompt_options())
        if not ids:
            raise InvalidRequest("text_input: it is empty, and needs at least 1 token")
        return response({tensors.INPUT_IDS.name: [ids]})


def _new_messages(inputs: Inputs) -> list[dict[str, Any]]:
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
