"""Asks the model for a conversation's next turn, and reads the reply as one stream of events."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from nereid.gateway.api_error import ApiError
from nereid.gateway.conversation import Conversation
from nereid.gateway.model import guide
from nereid.gateway.prompting import for_template
from nereid.gateway.request_context import RequestContext
from nereid.gateway.tools.grammars import reply_grammar
from nereid.gateway.tools.syntax import SYNTAXES
from nereid.gateway.vocabulary import Vocabulary
from nereid.text.lark import quoted
from nereid.text.template import Message
from nereid.text.thoughts import THINK, ThoughtMarks, ThoughtTracker
from nereid_client import (
    CallEnd,
    CallStart,
    Completion,
    ModelCard,
    ReplyEvent,
    ReplyParser,
    TextDelta,
)


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int = 0
    reasoning_tokens: int = 0


class ReplyStart(NamedTuple):
    """A reply's first event."""

    usage: Usage


class ReplyEnd(NamedTuple):
    """A reply's last event."""

    reason: Literal["eos", "stop", "length", "calls"]
    stop_word: str | None
    usage: Usage


AssistantEvent = ReplyStart | ReplyEvent | ReplyEnd


async def chat_prompt(
    context: RequestContext, card: ModelCard, conversation: Conversation
) -> tuple[list[Message], dict[str, Any]]:
    """The messages for Triton, and the options that render them, with the images loaded."""
    await context.request.state.images.load(context, card, conversation)
    return for_template(conversation, card.format_for(has_tools=bool(conversation.tools.tools)))


class AssistantRequest:
    """A conversation as a request to Triton: its `messages` and `options`."""

    def __init__(
        self,
        card: ModelCard,
        conversation: Conversation,
        messages: list[Message],
        options: dict[str, Any],
        inline_reasoning: bool,
    ) -> None:
        self.card, self.conversation, self.vocabulary = card, conversation, Vocabulary([])
        self.format = card.format_for(has_tools=bool(conversation.tools.tools))
        self.marks = ThoughtMarks(*self.format.thought_marks or THINK)
        self.messages, self.options = messages, options
        self.is_guided = bool(options.get("guided_decoding_guide_type"))
        self.shows_special_tokens = options.get("skip_special_tokens") is False
        # Reasoning cannot stay inline if a guide holds the text, or if its marks are not <think>,
        # since clients look for no others.
        is_held = self.is_guided or conversation.tools.is_forced
        is_apart = self.format.thought_marks and (is_held or self.marks != THINK)
        self.is_inline = inline_reasoning and not is_apart
        self.has_marks = bool(conversation.tools.tools or self.format.thought_marks)

    @classmethod
    async def prepare(
        cls,
        context: RequestContext,
        card: ModelCard,
        conversation: Conversation,
        options: dict[str, Any],
        inline_reasoning: bool = False,
    ) -> "AssistantRequest":
        """Builds the request. `options` are Triton's, from the API's fields, with any guide."""
        messages, rendering = await chat_prompt(context, card, conversation)
        request = cls(card, conversation, messages, options | rendering, inline_reasoning)
        if request.has_marks or options.get("stop_words") or options.get("return_log_probs"):
            request.vocabulary = await context.model.vocabulary()
        if request.has_marks:  # many marks are special tokens
            request.options["skip_special_tokens"] = False
        request._set_grammar(context)
        return request

    @property
    def may_think(self) -> bool:
        """False if a guide holds the reply from its first token, even within an open thought."""
        options = self.options
        return "guide_after_thought" in options or not options.get("guided_decoding_guide_type")

    async def events(
        self, context: RequestContext, stream: bool
    ) -> AsyncGenerator[list[AssistantEvent], None]:
        """Runs the request for one sequence. Unless it is streamed, its events come together."""
        options, reader, ids = self.options | context.common_options, ReplyReader(self), list[int]()
        parts = await context.model.run([self.messages], options, context.arrived, stream)
        async with aclosing(parts):
            async for _, part in parts:
                usage = Usage(part.prompt_tokens, part.cached_tokens)
                events: list[AssistantEvent] = [] if ids else [ReplyStart(usage)]
                events += reader.read(part)
                ids += part.token_ids
                if part.finish_reason:
                    usage = Usage(*usage[:2], len(ids), reader.reasoning_tokens)
                    reason: Any = reader.finish_reason(part)
                    words = options.get("stop_words") if reason == "stop" else None
                    word = self.vocabulary.stop_word(ids, words) if words else None
                    events.append(ReplyEnd(reason, word, usage))
                yield events

    def _set_grammar(self, context: RequestContext) -> None:
        selection, options = self.conversation.tools, self.options
        syntax, kind = SYNTAXES[self.format.call_form], options.get("guided_decoding_guide_type")
        thinks = bool(self.format.thought_marks) and self.card.has_thought_options
        schema = None
        if selection.is_forced:  # a format and stop words are for text, and there will be none
            options["stop_words"] = options["stop_token_ids"] = None
        elif kind in ("json", "json_schema"):
            given = options["guided_decoding_guide"]
            schema = given if isinstance(given, str) else quoted(given or {"type": "object"})
        elif kind and selection.tools:
            raise ApiError("tools: only a JSON format can go with them, unless tool_choice is none")
        elif kind and syntax.answer_header:
            thinks = False  # only a JSON guide can be put behind the header
        needs_header = schema is not None and bool(syntax.answer_header)
        if needs_header or (selection.tools and (kind or selection.is_enforced)):
            if not kind:
                context.field_names |= {"guided_decoding_guide": "tools"}
            grammar = reply_grammar(selection, syntax, self.vocabulary.token_of_mark, schema)
            options |= guide("ebnf_grammar", grammar)
        if thinks and options.get("guided_decoding_guide_type"):
            options["guide_after_thought"] = True
        if self.format.thought_marks:
            options["thinking_budget"] = self.conversation.thinking.budget


class ReplyReader:
    """Turns the parts of one sequence into events of reasoning, text and tool calls."""

    def __init__(self, request: AssistantRequest) -> None:
        self._request, selection = request, request.conversation.tools
        self._parser = None
        if selection.tools or not request.is_inline:
            self._parser = ReplyParser(
                request.card,
                [{"name": x.name, "parameters": x.parameters} for x in selection.tools],
                max_calls=selection.max_calls,
                inline_reasoning=request.is_inline,
                is_guided=request.is_guided,
                is_strict=selection.is_enforced and not selection.is_forced,
            )
        self._hidden: set[str] = set()
        self._thought: ThoughtTracker | None = None
        self._has_closed_call = False

    @property
    def reasoning_tokens(self) -> int:
        return self._thought.tokens if self._thought else 0

    def read(self, part: Completion) -> list[ReplyEvent]:
        request = self._request
        if request.has_marks:
            is_open = request.may_think and (part.starts_in_thought or self._continues_thought())
            self._thought = thought = self._thought or ThoughtTracker(request.marks, is_open)
            for token in part.token_ids:
                thought.add(request.vocabulary[token].data)
            part = replace(part, text=self._shown_text(part), starts_in_thought=is_open)
        if self._parser is None:
            return [TextDelta(part.text)] if part.text else []
        events = self._parser.feed(part)
        for event in events:
            if isinstance(event, CallStart | CallEnd):
                self._has_closed_call = isinstance(event, CallEnd)
        if request.conversation.tools.is_forced:  # any text is a call, cut off before its name
            return [event for event in events if not isinstance(event, TextDelta)]
        return events

    def finish_reason(self, part: Completion) -> str:
        is_done = part.finish_reason in ("eos", "stop")
        return "calls" if is_done and self._has_closed_call else part.finish_reason

    def _continues_thought(self) -> bool:
        """Whether the reply continues a last message that ends within a thought."""
        request = self._request
        if self._thought or request.is_guided or not request.conversation.continues_last_turn:
            return False
        text = str(request.messages[-1]["content"])
        return text.rfind(request.marks.opening) > text.rfind(request.marks.closing)

    def _shown_text(self, part: Completion) -> str:
        """The part's text without special tokens, except those that the parser looks for."""
        text = part.text
        if not self._request.shows_special_tokens:
            # Their names are kept between parts, because a stop word can hold a token's text back.
            # A closing one is not in the text, which may spell its name: </s> is also HTML.
            ids = part.token_ids[:-1] if part.finish_reason in ("eos", "stop") else part.token_ids
            tokens = map(self._request.vocabulary.__getitem__, ids)
            for name in {x.data.decode() for x in tokens if x.is_special}:
                if not (self._parser and self._parser.looks_for(name)):
                    self._hidden.add(name)
            for name in self._hidden:
                text = text.replace(name, "")
        return text
