"""`preprocessing`: a prompt to token ids, or a conversation's turn to checked messages.

It also describes the model, to clients that have none of its files.
"""

import hashlib
from contextlib import suppress
from functools import cached_property, partial
from typing import Annotated, Any

import msgspec

from nereid.backend import tensors
from nereid.backend.async_model import AsyncTritonModel
from nereid.backend.inputs import EMPTY_TEXT, RequestInputs
from nereid.backend.preprocessing_wait import note_wait
from nereid.backend.unary_reply import UnaryReply
from nereid.errors import InvalidRequest
from nereid.logs import as_request_error
from nereid.text.chat_format import chat_format
from nereid.text.tokenizer import TOOL_USE

GatewayCounts = dict[str, Annotated[int, msgspec.Meta(ge=0, le=1 << 20)]]


class Preprocessing(AsyncTritonModel):
    submits_requests = False

    def prepare(self) -> None:
        data = self.tokenizer.data
        # Probing also loads the template engine, so that the first chat does not wait for that.
        self._formats = {
            name: chat_format(template, data.special_tokens, name == "tool_use_format")
            for name, template in (
                ("chat_format", data.chat_template),
                ("tool_use_format", data.named_templates.get(TOOL_USE)),
            )
            if template
        }

    def execute(self, requests: list[Any]) -> None:
        with self.link.heartbeat:
            self.accept_each(requests, self._accept)

    def _accept(self, request: Any, reply: UnaryReply) -> None:
        wanted = list(request.requested_output_names())
        inputs = RequestInputs(request, self.settings.max_prompt_bytes)
        if wanted == [tensors.MODEL_CARD.name]:
            with suppress(InvalidRequest, msgspec.DecodeError):  # other callers send any text
                text = inputs.get(tensors.TEXT_INPUT) or "{}"
                if counts := msgspec.json.decode(text, type=GatewayCounts):
                    self.loop.post(partial(self._count_for_gateway, counts))
            reply.answer({tensors.MODEL_CARD.name: [[self._card()]]})
        elif wanted == [tensors.VOCABULARY.name]:
            reply.answer({tensors.VOCABULARY.name: [[self._vocabulary]]})
        elif tensors.INPUT_IDS.name in wanted:
            deadline_ms = max(inputs.get(tensors.DEADLINE) or 0, 0) or None
            then = partial(self._pass_on, reply, deadline_ms)
            job = inputs.tokens(self.tokenizer, images=inputs.images(self.settings))
            reply.tokenize(self.lanes, job, deadline_ms, then)
        else:
            # Only sequence_generator can tokenize a turn: the template needs the whole history.
            try:
                reply.answer(_turn(_new_messages(inputs)))
            except Exception as error:
                reply.answer(_turn([], str(as_request_error(error))))

    def _pass_on(self, reply: UnaryReply, deadline_ms: int | None, ids: list[int]) -> None:
        if not ids:
            raise InvalidRequest(EMPTY_TEXT)
        if deadline_ms:
            note_wait(self.link.shared_memory, ids, deadline_ms, reply.age)
        reply.answer({tensors.INPUT_IDS.name: [ids]})

    def _count_for_gateway(self, counts: dict[str, int]) -> None:
        """The gateway has no metrics of its own. It sends its counts when it asks for the card."""
        metrics = self.loop.telemetry.metrics
        metrics.record("log_lines_dropped_total", counts.pop("log_lines_dropped", 0))
        for outcome, count in counts.items():
            metrics.count_request(outcome, count)

    def _card(self) -> bytes:
        settings, data = self.settings, self.tokenizer.data
        # An older copy of the model repository declares neither this input nor the one below.
        takes_images = data.images and '"images"' in self.config_json
        return msgspec.json.encode(
            {
                "name": settings.model_names[0],
                "aliases": settings.model_names[1:],
                "revision": settings.revision,
                "context_length": data.context_length,
                "chat_template": data.chat_template,
                "vocabulary_digest": self._digest,
                "max_requests": settings.max_requests,
                "max_sequences": settings.batch_size * settings.replicas,
                "max_reply_log_probs": settings.max_reply_log_probs,
                "max_images": settings.max_images if takes_images else 0,
                "max_image_bytes": settings.max_image_bytes if takes_images else 0,
                "has_engine": self.is_ready(),
                "loras": self.link.lora_names,
                "has_thought_options": "guide_after_thought" in self.config_json,
                **self._formats,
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


def _turn(messages: list[dict[str, Any]], refusal: str = "") -> dict[str, Any]:
    return {
        tensors.NEW_MESSAGES.name: [[msgspec.json.encode(messages)]],
        tensors.REFUSAL.name: [[refusal.encode()]],
    }
