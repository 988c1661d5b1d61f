"""`/v1/responses`."""

from contextlib import aclosing
from typing import Annotated, Any, Literal

from msgspec import Meta, field

from nereid.gateway.api_error import ApiError
from nereid.gateway.assistant import AssistantRequest
from nereid.gateway.bodies import StrictBody, read_as
from nereid.gateway.conversation import Conversation, Thinking, Turn
from nereid.gateway.model import guide
from nereid.gateway.openai import models
from nereid.gateway.openai.fields import ReplyRequest, StreamOptions
from nereid.gateway.openai.responses.items import add_items, selection_of
from nereid.gateway.openai.responses.output import ResponseWriter, response_id_of
from nereid.gateway.openai.responses.store import Reserve, ResponseStore
from nereid.gateway.openai.thinking import Budget, ReasoningObject, merged
from nereid.gateway.request_context import Events, RequestContext
from nereid.text.prompts import MAX_MESSAGES

NO_OP_VALUES = {"background": (False,), "top_logprobs": (0,), "max_tokens": ()}
FIELDS = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "guided_decoding_guide": "text.format",
}
# A response repeats these from its request, and has these defaults for them.
ECHOED: dict[str, Any] = {
    **dict.fromkeys(("instructions", "max_output_tokens", "previous_response_id", "reasoning")),
    **dict.fromkeys(("temperature", "top_p", "user")),
    "metadata": {},
    "parallel_tool_calls": True,
    "store": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "truncation": "disabled",
}


class TextFormat(StrictBody):
    type: Literal["text", "json_object", "json_schema"]
    schema: dict[str, Any] | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # ignored, since a schema is always enforced


class TextOptions(StrictBody):
    format: TextFormat | None = None
    verbosity: str | None = None  # a hint, which only OpenAI's own models take


class ResponsesRequest(ReplyRequest, kw_only=True):
    input: str | Annotated[list[dict[str, Any]], Meta(max_length=MAX_MESSAGES)] = field(
        default_factory=list
    )
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    text: TextOptions = field(default_factory=TextOptions)
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningObject | None = None
    thinking_budget: Budget | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    include: list[str] = field(default_factory=list)

    # Labels, hints and a limit on hosted tools, which are accepted and ignored.
    stream_options: StreamOptions | None = None
    metadata: Any = None
    client_metadata: Any = None
    safety_identifier: Any = None
    service_tier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None
    max_tool_calls: Any = None

    def guide_options(self) -> dict[str, Any]:
        given = self.text.format
        if given is None or given.type == "text":
            return {}
        if given.type == "json_object":
            return guide("json", None)
        if given.schema is None:
            raise ApiError("text.format.schema: it is required")
        return guide("json_schema", given.schema)


async def create(context: RequestContext) -> Any:
    request = read_as(ResponsesRequest, context.body, NO_OP_VALUES)
    if "message.output_text.logprobs" in request.include:
        raise ApiError("include: for log probabilities, use /v1/chat/completions")
    if request.reasoning and request.reasoning.exclude:
        raise ApiError("reasoning.exclude: a response always has its reasoning, as an item apart")
    request.max_tokens, context.field_names = request.max_output_tokens, dict(FIELDS)
    if request.truncation == "auto":
        request.truncate_prompt_tokens = request.truncate_prompt_tokens or -1
    store: ResponseStore = context.request.state.responses
    conversation, items = _conversation(request, store, context.reserve)
    card = await models.find(context, request.model)
    options = request.reply_options(card) | request.guide_options()
    assistant = await AssistantRequest.prepare(context, card, conversation, options)
    sent = {name: x for name in ECHOED if (x := context.body.get(name)) is not None}
    writer = ResponseWriter(ECHOED | sent | {"model": card.name})

    async def stream() -> Events:
        async with aclosing(assistant.events(context, request.stream)) as batches:
            async for events in batches:
                written = writer.write(events)
                # It is stored before the last event is sent, as the client may refer to it at once.
                if request.store and writer.response["usage"]:
                    store.add(writer.response, items)
                if written:
                    yield written

    if request.stream:
        context.name_events(on_failure=writer.fail)
        return stream()
    async for _ in stream():
        pass
    return writer.response


async def show(context: RequestContext) -> Any:
    store: ResponseStore = context.request.state.responses
    return store.response(context.request.path_params["id"], "id", context.reserve)


async def delete(context: RequestContext) -> Any:
    context.request.state.responses.remove(response_id := context.request.path_params["id"])
    return {"id": response_id, "object": "response.deleted", "deleted": True}


def _conversation(
    request: ResponsesRequest, store: ResponseStore, reserve: Reserve
) -> tuple[Conversation, list[dict[str, Any]]]:
    """The conversation, and its items to store. As at OpenAI, those lack `instructions`."""
    earlier: list[dict[str, Any]] = []
    if request.previous_response_id:
        earlier = store.history(request.previous_response_id, reserve)
    given = request.input
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    items = _without_references(items, store, reserve)
    if not (earlier or items):
        raise ApiError("input: it is required")
    turns = [Turn("system", [request.instructions])] if request.instructions else []
    add_items(turns, earlier, "previous_response_id")
    add_items(turns, items, "input")
    tools = selection_of(request.tools, request.tool_choice, request.parallel_tool_calls)
    thinking = merged(Thinking(budget=request.thinking_budget), request.reasoning)
    return Conversation(turns, tools, thinking, request.chat_template_kwargs), earlier + items


def _without_references(
    items: list[dict[str, Any]], store: ResponseStore, reserve: Reserve
) -> list[dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    used, resolved = set[str](), []
    for at, item in enumerate(items):
        if item.get("type") == "item_reference" or item.keys() == {"id"}:
            item_id, path = str(item.get("id")), f"input[{at}].id"
            if item_id not in found:
                response = store.response(response_id_of(item_id), path, reserve)
                found |= {x["id"]: x for x in response["output"]}
            # A repeated reference would let a small request stand for a huge one.
            if item_id not in found or item_id in used:
                raise ApiError(f"{path}: {item_id[:80]!r} is no stored item, or is repeated")
            used.add(item_id)
            item = found[item_id]
        resolved.append(item)
    return resolved
