"""`/tokenize` and `/detokenize`, as vLLM has them."""

from typing import Any

from nereid.gateway import large_replies
from nereid.gateway.api_error import ApiError
from nereid.gateway.assistant import chat_prompt
from nereid.gateway.bodies import StrictBody, read_as
from nereid.gateway.openai import models
from nereid.gateway.openai.chat import ChatRequest
from nereid.gateway.request_context import RequestContext
from nereid.gateway.triton_client import ANY_LENGTH
from nereid_client import Prompt

CHAT_FIELDS = ("tools", "chat_template_kwargs", "add_generation_prompt", "continue_final_message")


class TokenizeRequest(StrictBody):
    model: str = ""
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
    # These are checked as a chat's are.
    messages: Any = None
    tools: Any = None
    chat_template_kwargs: Any = None
    add_generation_prompt: Any = None
    continue_final_message: Any = None


class DetokenizeRequest(StrictBody):
    tokens: list[int]
    model: str = ""


async def tokenize(context: RequestContext) -> Any:
    request = read_as(TokenizeRequest, context.body)
    card = await models.find(context, request.model)
    if (request.prompt is None) == (request.messages is None):
        raise ApiError("prompt: send either it or messages")
    prompt: Prompt = request.prompt or ""
    options: dict[str, Any] = {}
    chat_fields = {name: getattr(request, name) for name in ("messages", *CHAT_FIELDS)}
    if request.messages is not None:
        conversation = read_as(ChatRequest, chat_fields).conversation()
        prompt, options = await chat_prompt(context, card, conversation)
    elif unused := [name for name, value in chat_fields.items() if value is not None]:
        raise ApiError(f"{unused[0]}: it needs messages, not a prompt")
    options["add_special_tokens"] = request.add_special_tokens
    ids = await context.model.client.tokenize(prompt, options | ANY_LENGTH)
    labels = None
    if request.return_token_strs:
        label = (await context.model.vocabulary()).label
        labels = await large_replies.build(len(ids), lambda: list(map(label, ids)))
    return {
        "count": len(ids),
        "max_model_len": card.context_length,
        "tokens": ids,
        "token_strs": labels,
    }


async def detokenize(context: RequestContext) -> Any:
    request = read_as(DetokenizeRequest, context.body)
    await models.find(context, request.model)
    ids, vocabulary = request.tokens, await context.model.vocabulary()
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < len(vocabulary):
            raise ApiError(f"tokens: {token} is not in 0 to {len(vocabulary) - 1}")
    pieces = await large_replies.build(len(ids), lambda: [vocabulary[x].data for x in ids])
    # SentencePiece drops the space of a text's first token, which only the tokenizer knows.
    if ids and pieces[0].startswith(b" ") and pieces[0].isascii():
        pieces[0] = (await context.model.client.detokenize(ids[:1])).encode()
    return {"prompt": b"".join(pieces).decode(errors="replace")}
