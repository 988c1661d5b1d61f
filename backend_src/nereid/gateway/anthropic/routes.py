"""`/v1/messages` and `/v1/messages/count_tokens`."""

from contextlib import aclosing
from typing import Annotated, Any, Literal

from msgspec import Meta, field

from nereid.gateway.anthropic.blocks import (
    ContentBlock,
    MessageParam,
    ToolChoiceParam,
    selection_of,
    turns_of,
)
from nereid.gateway.anthropic.output import MessageWriter
from nereid.gateway.api_error import ApiError
from nereid.gateway.assistant import AssistantRequest, chat_prompt
from nereid.gateway.bodies import NoOpValues, StrictBody, read_as
from nereid.gateway.conversation import Conversation, Thinking
from nereid.gateway.model import guide
from nereid.gateway.openai import models
from nereid.gateway.openai.fields import BOUNDED_LIST, ReplyRequest
from nereid.gateway.openai.thinking import ThinkingObject, merged
from nereid.gateway.request_context import Events, RequestContext
from nereid.gateway.triton_client import ANY_LENGTH
from nereid.text.prompts import MAX_MESSAGES

KEEP_ALL_THINKING = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
NO_OP_VALUES: NoOpValues = {
    "thread": (),
    "context_management": (KEEP_ALL_THINKING, {"edits": []}, {}),
    "mcp_servers": ([],),
    "stop": (),
}


class OutputFormat(StrictBody):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(StrictBody):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesRequest(ReplyRequest, kw_only=True):
    messages: Annotated[list[MessageParam], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[ContentBlock] = ""
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    stop_sequences: Annotated[list[str], BOUNDED_LIST] | None = None
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: ToolChoiceParam = field(default_factory=ToolChoiceParam)
    thinking: ThinkingObject | None = None
    output_config: OutputConfig = field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # the older place of `output_config.format`
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    # Labels and hints, which are accepted and ignored.
    cache_control: Any = None
    metadata: Any = None
    service_tier: Any = None
    speed: Any = None

    def conversation(self) -> Conversation:
        turns, variables = turns_of(self.system, self.messages), self.chat_template_kwargs
        if not turns:
            raise ApiError("messages: they have no content")
        # A last message of the assistant's is the beginning of the reply.
        if turns[-1].role == "assistant" and not turns[-1].calls:
            if any(turns[-1].parts):
                variables = {"continue_final_message": True} | variables
            elif len(turns) > 1:
                turns.pop()
        thinking = merged(self.thinking, Thinking(effort=self.output_config.effort))
        return Conversation(turns, selection_of(self.tools, self.tool_choice), thinking, variables)


async def create(context: RequestContext) -> Any:
    request = read_as(MessagesRequest, context.body, NO_OP_VALUES)
    request.stop, conversation = request.stop_sequences, request.conversation()
    card = await models.find(context, request.model)
    options = request.reply_options(card)
    if output_format := request.output_config.format or request.output_format:
        options |= guide("json_schema", output_format.schema)
    assistant = await AssistantRequest.prepare(context, card, conversation, options)
    writer = MessageWriter(card.name, request.max_tokens)

    async def stream() -> Events:
        async with aclosing(assistant.events(context, request.stream)) as batches:
            async for events in batches:
                if written := writer.write(events):
                    yield written

    if request.stream:
        context.name_events()
        return stream()
    async for _ in stream():
        pass
    return writer.message


async def count_tokens(context: RequestContext) -> Any:
    request = read_as(MessagesRequest, context.body, NO_OP_VALUES)
    conversation, card = request.conversation(), await models.find(context, request.model)
    messages, options = await chat_prompt(context, card, conversation)
    ids = await context.model.client.tokenize(messages, options | ANY_LENGTH)
    return {"input_tokens": len(ids)}
