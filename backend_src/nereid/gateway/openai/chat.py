"""`/v1/chat/completions`."""

from typing import Annotated, Any

from msgspec import Meta, field

from nereid.gateway.api_error import ApiError
from nereid.gateway.assistant import AssistantRequest, ReplyReader
from nereid.gateway.bodies import read_as
from nereid.gateway.conversation import Conversation, Thinking
from nereid.gateway.openai import models
from nereid.gateway.openai.fields import ROUTER_DEFAULTS, SamplingRequest, TopLogProbsCount
from nereid.gateway.openai.messages import ChatMessages, turns_of
from nereid.gateway.openai.replies import FINISH_REASONS, ResponseBuilder, ResponseNames
from nereid.gateway.openai.thinking import Budget, ReasoningObject, ThinkingObject, merged
from nereid.gateway.request_context import RequestContext
from nereid.gateway.tools.selection import ToolSelection
from nereid.gateway.vocabulary import finite
from nereid_client import ArgumentsDelta, CallStart, Completion, ReasoningDelta, TextDelta

RESPONSE_NAMES = ResponseNames("chatcmpl", "chat.completion", "chat.completion.chunk")
NO_OP_VALUES = {
    "store": (False,),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "functions": ([],),
    "function_call": ("none",),
    "echo": (False,),
    "spaces_between_special_tokens": (True, False),
    "stream_reasoning": (True,),
    **ROUTER_DEFAULTS,
}
TEMPLATE_FIELDS = ("add_generation_prompt", "continue_final_message", "documents")
GUIDE_FIELDS = (
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
)
REASONING_FIELDS = ("reasoning_content", "reasoning")  # clients read the one or the other


class ChatRequest(SamplingRequest, kw_only=True):
    messages: ChatMessages
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopLogProbsCount = 0
    tools: list[Any] = field(default_factory=list)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True

    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: list[dict[str, Any]] | None = None

    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    thinking: bool | ThinkingObject | None = None
    reasoning: bool | ReasoningObject | None = None
    thinking_budget: Budget | None = None
    thinking_token_budget: Budget | None = None
    separate_reasoning: bool | None = None
    include_reasoning: bool = True

    # Labels and hints, which would not change a reply at OpenAI either.
    metadata: Any = None
    safety_identifier: Any = None
    service_tier: Any = None
    prediction: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None

    def __post_init__(self) -> None:
        self.max_tokens = self.max_completion_tokens or self.max_tokens

    @property
    def shows_reasoning(self) -> bool:
        return self.include_reasoning and not getattr(self.reasoning, "exclude", False)

    def conversation(self) -> Conversation:
        tools = ToolSelection.from_request(self.tools, self.tool_choice, self.parallel_tool_calls)
        thinking = merged(
            Thinking(self.enable_thinking, self.reasoning_effort, self.thinking_budget),
            Thinking(budget=self.thinking_token_budget),
            self.thinking,
            self.reasoning,
        )
        given = {x: getattr(self, x) for x in TEMPLATE_FIELDS if getattr(self, x) is not None}
        variables = self.chat_template_kwargs | given
        return Conversation(turns_of(self.messages), tools, thinking, variables)


async def chat(context: RequestContext) -> Any:
    request = read_as(ChatRequest, context.body, NO_OP_VALUES)
    if request.top_logprobs and not request.logprobs:
        raise ApiError("top_logprobs: it needs logprobs to be true")
    conversation = request.conversation()
    if conversation.tools.is_forced:
        for name in GUIDE_FIELDS:
            if getattr(request, name) not in (None, {}):
                raise ApiError(f"{name}: a forced tool call has its own grammar")
        request.stop = request.stop_token_ids = None
    card = await models.find(context, request.model)
    top_count = request.top_logprobs if request.logprobs else None
    is_apart = request.separate_reasoning
    if is_apart is None:
        is_apart = context.settings.reasoning == "separate"
    assistant = await AssistantRequest.prepare(
        context,
        card,
        conversation,
        request.options(card, top_count),
        inline_reasoning=request.shows_reasoning and not is_apart,
    )
    replies = ResponseBuilder(context, request, RESPONSE_NAMES, card.name, top_count)
    return await replies.answer(
        [assistant.messages], assistant.options, lambda _: ChatChoiceFormatter(request, assistant)
    )


class ChatChoiceFormatter:
    """Formats one sequence's events as a chat choice."""

    def __init__(self, request: ChatRequest, assistant: AssistantRequest) -> None:
        self._request, self._vocabulary = request, assistant.vocabulary
        self._reader = ReplyReader(assistant)
        self._has_begun, self._calls = False, 0

    @property
    def reasoning_tokens(self) -> int:
        return self._reader.reasoning_tokens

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
        deltas = [choice] if self._request.return_token_ids or any(choice.values()) else []
        if not self._has_begun:
            self._has_begun = True
            opening = {"role": "assistant", "content": ""}
            deltas.insert(0, {"delta": opening, "logprobs": None, "finish_reason": None})
        return deltas

    def _delta(self, part: Completion) -> dict[str, Any]:
        content, reasoning, calls = "", "", list[dict[str, Any]]()
        for event in self._reader.read(part):
            match event:
                case TextDelta(text):
                    content += text
                case ReasoningDelta(text) if self._request.shows_reasoning:
                    reasoning += text
                case CallStart(name, call_id):
                    call = {"index": self._calls, "id": call_id, "type": "function"}
                    calls.append(call | {"function": {"name": name, "arguments": ""}})
                    self._calls += 1
                case ArgumentsDelta(text) if calls:
                    calls[-1]["function"]["arguments"] += text
                case ArgumentsDelta(text):
                    calls.append({"index": self._calls - 1, "function": {"arguments": text}})
        delta = {"content": content, "tool_calls": calls} | dict.fromkeys(
            REASONING_FIELDS, reasoning
        )
        return {key: value for key, value in delta.items() if value}

    def _ending(self, part: Completion) -> dict[str, Any]:
        return {
            "logprobs": self._scores(part) if self._request.logprobs else None,
            "finish_reason": FINISH_REASONS[self._reader.finish_reason(part)],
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
