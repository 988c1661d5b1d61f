"""The client's side of a conversation: which flags and messages the next turn needs."""

import uuid
from typing import Any

from nereid_client.errors import InvalidRequest, UnknownConversation
from nereid_client.tensors import add_input
from nereid_client.types import Completion, Message, Options, Turn
from nereid_client.wire import make_request

CLOSE_SECONDS = 5


class ConversationState:
    def __init__(self, system: str | None) -> None:
        self.id = uuid.uuid4().hex
        self._opening = [{"role": "system", "content": system}] if system else []
        self._sent = self._closed = False
        self._completed = 0

    def request(self, message: Turn, options: Options, stream: bool) -> Any:
        if self._closed:
            raise UnknownConversation("the conversation is closed")
        new: list[Message] = (
            [{"role": "user", "content": message}] if isinstance(message, str) else [*message]
        )
        if not new:
            raise InvalidRequest("messages: expected at least 1 message")
        self._sent = True
        # Until a turn has succeeded the history is empty, so starting again loses nothing.
        if self._completed:
            return self._request(new, options, stream)
        return self._request([*self._opening, *new], options, stream, "sequence_start")

    def note(self, part: Completion) -> Completion:
        self._completed += part.is_last
        return part

    def closing_request(self) -> Any | None:
        needed, self._closed = self._sent and not self._closed, True
        return self._request([], {}, False, "sequence_end") if needed else None

    def _request(self, new: list[Message], options: Options, stream: bool, *flags: str) -> Any:
        request = make_request(new, options, stream, "conversation")
        # The server may have finished a turn that timed out here, or whose loop was left.
        add_input(request, "completed_turns", self._completed, "INT32")
        request.parameters["sequence_id"].string_param = self.id
        for flag in flags:
            request.parameters[flag].bool_param = True
        return request
