"""`preprocessing`: a prompt to token ids, or a conversation's turn to checked messages."""

from typing import Any

import msgspec

from nereid.backend import tensors
from nereid.backend.attached import AttachedModel
from nereid.backend.inputs import Inputs
from nereid.backend.responses import error_response, response
from nereid.errors import InvalidRequest, NereidError
from nereid.text.prompts import parse_messages


class Preprocessing(AttachedModel):
    def prepare(self) -> None:
        self.tokenizer.warm_up()

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        try:
            return response(self._process(Inputs(request, self.settings.max_prompt_bytes)))
        except NereidError as error:
            return error_response(error.code, str(error))

    def _process(self, inputs: Inputs) -> dict[str, Any]:
        turn_text = inputs.get(tensors.TURN_TEXT, called="text_input")
        turn_messages = inputs.get(tensors.TURN_MESSAGES, called="messages")
        if turn_text is not None or turn_messages is not None:
            # Only sequence_generator can tokenize a turn: the template needs the whole history.
            turn = _one_of(turn_text, turn_messages)
            if isinstance(turn, str):
                turn = [{"role": "user", "content": turn}] if turn else []
            return {tensors.NEW_MESSAGES.name: [[msgspec.json.encode(turn)]]}
        prompt = _one_of(inputs.get(tensors.TEXT_INPUT), inputs.get(tensors.MESSAGES))
        ids = self.tokenizer.encode(prompt, inputs.prompt_options())
        if not ids:
            raise InvalidRequest("text_input: it is empty, and needs at least 1 token")
        return {tensors.INPUT_IDS.name: [ids]}


def _one_of(text: str | None, messages: str | None) -> str | list[dict[str, Any]]:
    if text is not None and messages is None:
        return text
    if messages is not None and text is None:
        return parse_messages(messages)
    raise InvalidRequest("send exactly one of text_input and messages")
