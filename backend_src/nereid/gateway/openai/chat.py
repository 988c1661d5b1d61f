"""`/v1/chat/completions`."""

import secrets
from typing import Annotated, Any

from msgspec import Meta, field

from nereid.gateway.api_error import ApiError
from nereid.gateway.bodies import read_as
from nereid.gateway.openai import models
from nereid.gateway.openai.fields import SamplingRequest, TopLogProbsCount
from nereid.gateway.openai.messages import ChatMessage, for_template
from nereid.gateway.openai.replies import FINISH_REASONS, ResponseBuilder, ResponseNames
from nereid.gateway.request_context import RequestContext
from nereid.gateway.tools.parsing import ALL_MARKS, ArgumentsDelta, ToolCallParser, ToolCallStart
from nereid.gateway.tools.prompting import with_tools
from nereid.gateway.tools.selection import MAX_TOOLS, Tool, ToolSelection
from nereid.gateway.vocabulary import Vocabulary, finite
from nereid.text.prompts import MAX_MESSAGES
from nereid_client import Completion

RESPONSE_NAMES = ResponseNames("chatcmpl", "chat.completion", "chat.completion.chunk")
NO_OP_VALUES = {
    "store": (False,),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "functions": ([],),
    "function_call": ("none",),
    "echo": (False,),
    "add_special_tokens": (False,),
    "spaces_between_special_tokens": (True, False),
}
TEMPLATE_FIELDS = (
    "add_generation_prompt",
    "continue_final_message",
    "documents",
    "reasoning_effort",
)
GUIDE_FIELDS = (
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
)


class ChatRequest(SamplingRequest, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopLogProbsCount = 0
    tools: Annotated[tuple[Tool, ...], Meta(max_length=MAX_TOOLS)] = ()
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True

    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: list[dict[str, Any]] | None = None
    reasoning_effort: str | None = None

    # Labels and hints, which would not change a reply at OpenAI either.
    metadata: Any = None
    safety_identifier: Any = None
    service_tier: Any = None
    prediction: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None


async def chat(context: RequestContext) -> Any:
    request = read_as(ChatRequest, context.body, NO_OP_VALUES)
    request.max_tokens = request.max_completion_tokens or request.max_tokens
    if request.top_logprobs and not request.logprobs:
        raise ApiError("top_logprobs: it needs logprobs to be true")
    selection = ToolSelection.from_request(
        request.tools, request.tool_choice, request.parallel_tool_calls
    )
    if selection.is_forced:
        for name in GUIDE_FIELDS:
            if getattr(request, name) not in (None, {}):
                raise ApiError(f"{name}: a forced tool call has its own grammar")
        request.stop = request.stop_token_ids = None  # they are for content, and would cut a call
        context.fields = {"guided_decoding_guide": "tools"}
    card = await models.find(context, request.model)
    options = request.options(card, request.top_logprobs if request.logprobs else None)
    options |= selection.options(is_guided="guided_decoding_guide_type" in options)
    shown = selection.shown(context.body.get("tools", []))
    messages, variables = with_tools(
        card.chat_template or "", for_template(request.messages), shown
    )
    variables |= {
        x: getattr(request, x) for x in TEMPLATE_FIELDS if getattr(request, x) is not None
    }
    options["chat_template_kwargs"] = request.chat_template_kwargs | variables or None
    needs_tokens = request.logprobs or (selection.tools and not selection.is_forced)
    vocabulary = await context.model.vocabulary() if needs_tokens else Vocabulary([])
    replies = ResponseBuilder(context, request, RESPONSE_NAMES, card.name)
    return await replies.answer(
        [messages], options, lambda _: ChatChoiceFormatter(request, vocabulary, selection)
    )


class ChatChoiceFormatter:
    """Formats one sequence as a chat choice, with any tool calls parsed out of its text."""

    def __init__(
        self, request: ChatRequest, vocabulary: Vocabulary, selection: ToolSelection
    ) -> None:
        self._request, self._vocabulary = request, vocabulary
        self._parser = (
            ToolCallParser(selection.names, selection.max_calls) if selection.tools else None
        )
        self._has_begun, self._calls, self._is_forced = False, 0, selection.is_forced
        self._hidden: set[str] = set()

    def whole(self, reply: Completion) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": "", "refusal": None}
        message |= self._delta(reply)
        if "tool_calls" in message:
            message["content"] = message["content"] or None
            for call in message["tool_calls"]:
                del call["index"]
        return {"message": message, **self._ending(reply)}

    def deltas(self, part: Completion) -> list[dict[str, Any]]:
        choice = {"delta": self._delta(part), **self._ending(part)}
        deltas = [choice] if any(choice.values()) else []
        if not self._has_begun:
            self._has_begun = True
            opening = {"role": "assistant", "content": ""}
            deltas.insert(0, {"delta": opening, "logprobs": None, "finish_reason": None})
        return deltas

    def _delta(self, part: Completion) -> dict[str, Any]:
        if self._parser is None:
            return {"content": part.text} if part.text else {}
        content, calls = "", list[dict[str, Any]]()
        for piece in self._parser.feed(self._text(part), is_last=bool(part.finish_reason)):
            match piece:
                case ToolCallStart(name):
                    call = {"index": self._calls, "id": f"call_{secrets.token_hex(12)}"}
                    calls.append(
                        call | {"type": "function", "function": {"name": name, "arguments": ""}}
                    )
                    self._calls += 1
                case ArgumentsDelta(text) if calls:
                    calls[-1]["function"]["arguments"] += text
                case ArgumentsDelta(text):
                    calls.append({"index": self._calls - 1, "function": {"arguments": text}})
                case str() if not self._is_forced:  # or it is a call, cut off before its name
                    content += piece
        return {key: x for key, x in (("content", content), ("tool_calls", calls)) if x}

    def _text(self, part: Completion) -> str:
        """The part's text without the special tokens that were fetched only to find tool calls.

        Those that mark a call stay, for the parser.
        """
        text = part.text
        if self._request.skip_special_tokens is not False:
            # Their names are kept between parts, because a stop word can hold a token's text back.
            tokens = map(self._vocabulary.__getitem__, part.token_ids)
            self._hidden |= {x.data.decode() for x in tokens if x.is_special}
            for name in self._hidden.difference(ALL_MARKS):
                text = text.replace(name, "")
        return text

    def _ending(self, part: Completion) -> dict[str, Any]:
        reason = FINISH_REASONS[part.finish_reason]
        has_called = self._parser and self._parser.has_closed_call
        return {
            "logprobs": self._scores(part) if self._request.logprobs else None,
            "finish_reason": "tool_calls" if has_called and reason == "stop" else reason,
        }

    def _scores(self, part: Completion) -> dict[str, Any]:
        tops = part.top_log_probs or [{}] * len(part.token_ids)
        content = [
            self._score(token, log_prob) | {"top_logprobs": [self._score(*x) for x in top.items()]}
            for token, log_prob, top in zip(part.token_ids, part.log_probs, tops, strict=True)
        ]
        # As at OpenAI, these are the content's tokens, and a closing EOS is none of them.
        return {
            "content": content[:-1] if part.finish_reason == "eos" else content,
            "refusal": None,
        }

    def _score(self, token: int, log_prob: float) -> dict[str, Any]:
        return {
            "token": self._request.label(self._vocabulary, token),
            "logprob": finite(log_prob),
            "bytes": list(self._vocabulary[token].data),
        }
