"""`sequence_generator`: a generator whose requests are the turns of conversations.

A conversation is its messages, and each turn renders all of them: templates may rewrite earlier
turns or add a system prompt. The prefix cache supplies the reuse, so no pages are held in between.
"""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import msgspec
import triton_python_backend_utils as pb_utils

from nereid.backend import tensors
from nereid.backend.generator import Generator
from nereid.backend.inputs import NO_IMAGES, RequestInputs, TokenizingJob
from nereid.backend.reply import Reply
from nereid.engine.outputs import Details, Output
from nereid.errors import InvalidRequest, Overloaded, UnknownConversation
from nereid.logs import as_request_error
from nereid.options import MAX_HELD_IMAGE_BYTES, PromptOptions
from nereid.text.image_layouts import with_image_parts
from nereid.text.images import ImageFile, check_image_bytes, check_image_count
from nereid.text.prompts import check_size, parse_messages
from nereid.text.template import Message, template_arguments

# Triton hands over every turn at once, so without this one client could queue any number.
MAX_WAITING_TURNS = 64


@dataclass
class PendingTurn:
    """A request of a conversation, which is running or waits behind an earlier one."""

    reply: Reply
    starts: bool
    ends: bool
    messages: list[Message] = field(default_factory=list)
    prompt_options: PromptOptions = field(default_factory=PromptOptions)
    completed_turns: int | None = None
    unread_images: TokenizingJob[tuple[ImageFile, ...]] = NO_IMAGES
    images: tuple[ImageFile, ...] = ()


class PastTurn(NamedTuple):
    messages: list[Message]  # the turn's own, and then the reply
    images: tuple[ImageFile, ...]


@dataclass
class OpenConversation:
    id: int | str
    history: list[PastTurn] | None = None  # None before START and after END
    turns: deque[PendingTurn] = field(default_factory=deque)  # the first is under way
    idle_since: float = 0
    routing_key: str = ""  # new at each START, because clients reuse ids

    @property
    def images(self) -> tuple[ImageFile, ...]:
        return tuple(image for past in self.history or () for image in past.images)

    @property
    def image_bytes(self) -> int:
        unread = sum(turn.unread_images.size for turn in self.turns)
        return unread + sum(len(image.data) for image in self.images)


class SequenceGenerator(Generator):
    def prepare(self) -> None:
        self.tokenizer.warm_up()
        self._conversations: dict[int | str, OpenConversation] = {}
        self._reported_count = 0
        self.loop.on_tick = self._expire

    def accept(self, request: Any, reply: Reply) -> Callable[[], None]:
        turn = PendingTurn(
            reply,
            starts=bool(request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START),
            ends=bool(request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END),
        )
        try:
            inputs = RequestInputs(request, self.settings.max_prompt_bytes)
            if refusal := inputs.get(tensors.REFUSAL):
                raise InvalidRequest(refusal)
            reply.options, reply.delivery = inputs.parameters()
            turn.messages = parse_messages(inputs.get(tensors.MESSAGES) or "[]")
            turn.prompt_options = inputs.prompt_options()
            turn.completed_turns = inputs.get(tensors.COMPLETED_TURNS)
            if (turn.completed_turns or 0) < 0:
                raise InvalidRequest("completed_turns: expected int >= 0")
            if not (turn.messages or turn.starts or turn.ends):
                raise InvalidRequest("messages: only a START or END turn may be empty")
            turn.messages = with_image_parts(turn.messages, inputs.image_count)
            turn.unread_images = inputs.images(self.settings)
        except Exception as error:
            # A refused turn is still queued, because Triton has acted on its START and END flags.
            self.loop.post(partial(self.loop.fail, reply, as_request_error(error)))
        return partial(self._enqueue, request.correlation_id(), turn)

    def _enqueue(self, sequence_id: int | str, turn: PendingTurn) -> None:
        conversation = self._conversations.get(sequence_id) or OpenConversation(sequence_id)
        most = self.settings.max_conversations
        if turn.unread_images.size:
            self._check_image_room(turn)
        is_new = turn.starts and sequence_id not in self._conversations
        if is_new and len(self._conversations) >= most:
            self.loop.fail(turn.reply, Overloaded(f"{most} conversations are open, the limit"))
        elif len(conversation.turns) > MAX_WAITING_TURNS:
            error = Overloaded(f"{MAX_WAITING_TURNS} turns of this conversation wait, the limit")
            self.loop.fail(turn.reply, error)
            if turn.starts or turn.ends:  # only the last refused turn with a flag need be kept
                if len(conversation.turns) > MAX_WAITING_TURNS + 1:
                    conversation.turns.pop()
                conversation.turns.append(turn)
        else:
            self._conversations[sequence_id] = conversation
            self.loop.set_deadline(turn.reply, turn.reply.options.deadline_ms)
            conversation.turns.append(turn)
            if len(conversation.turns) == 1:
                self._begin(conversation)

    def _check_image_room(self, turn: PendingTurn) -> None:
        held = sum(each.image_bytes for each in self._conversations.values())
        if held and held + turn.unread_images.size > MAX_HELD_IMAGE_BYTES:
            turn.unread_images = NO_IMAGES
            error = f"conversations hold {MAX_HELD_IMAGE_BYTES >> 20} MiB of images, the limit"
            self.loop.fail(turn.reply, Overloaded(error))

    def _begin(self, conversation: OpenConversation) -> None:
        turn = conversation.turns[0]
        if turn.starts:
            conversation.history, conversation.routing_key = [], turn.reply.id
        if not self.loop.is_open(turn.reply):
            self._end(conversation, None)
            return
        turn.reply.on_end = partial(self._end, conversation)
        if not turn.messages:
            self.loop.deliver(Output(turn.reply.id, finish_reason="stop", details=Details()))
            return
        if conversation.history and turn.completed_turns is not None:
            del conversation.history[turn.completed_turns :]
        self.loop.attempt(turn.reply, partial(self._tokenize, conversation, turn))

    def _tokenize(self, conversation: OpenConversation, turn: PendingTurn) -> None:
        if (history := conversation.history) is None:
            raise UnknownConversation(
                f"the conversation has ended, or was idle for over "
                f"{self.settings.conversation_idle_seconds:g} s; begin again with START"
            )
        transcript = [message for past in history for message in past.messages] + turn.messages
        size = len(msgspec.json.encode(transcript))
        check_size("the conversation's messages", size, self.settings.max_prompt_bytes)
        reply, options, key = turn.reply, turn.prompt_options, conversation.routing_key
        earlier_images = conversation.images

        def encode() -> list[int]:
            turn.images = turn.unread_images.run()
            images = earlier_images + turn.images
            check_image_count(len(images), self.settings)
            check_image_bytes(sum(len(image.data) for image in images), self.settings)
            return self.tokenizer.encode(transcript, options, images)

        job = TokenizingJob(
            size + len(options.chat_template_kwargs) + turn.unread_images.size, encode
        )
        self.lanes.enqueue(
            reply, job, lambda ids: self._send(reply, ids, earlier_images + turn.images, key)
        )

    def _end(self, conversation: OpenConversation, answer: str | None) -> None:
        turn = conversation.turns.popleft()
        if turn.ends:
            conversation.history = None
        elif turn.messages and answer is not None and conversation.history is not None:
            conversation.history.append(PastTurn(_with_answer(turn, answer), turn.images))
        conversation.idle_since = time.monotonic()
        if conversation.turns:
            self._begin(conversation)
        elif conversation.history is None:
            del self._conversations[conversation.id]

    def _expire(self) -> None:
        # Triton expires sequences too, but does not tell the model.
        oldest = time.monotonic() - self.settings.conversation_idle_seconds
        for conversation in list(self._conversations.values()):
            if not conversation.turns and conversation.idle_since < oldest:
                del self._conversations[conversation.id]
        if self._reported_count != len(self._conversations):
            self._reported_count = len(self._conversations)
            self.loop.telemetry.metrics.record("conversations_open", self._reported_count)


def _with_answer(turn: PendingTurn, answer: str) -> list[Message]:
    *earlier, last = turn.messages
    if not template_arguments(turn.prompt_options).get("continue_final_message"):
        return [*earlier, last, {"role": "assistant", "content": answer}]
    begun = last.get("content") or ""
    whole = begun + answer if isinstance(begun, str) else [*begun, {"type": "text", "text": answer}]
    return [*earlier, last | {"content": whole}]
