"""vLLM's `/render` routes, by which a router learns a request's tokens before it picks a server.

They take the body of the request that will follow, and answer with only `token_ids`.
"""

from typing import Any

from nereid.gateway.assistant import chat_prompt
from nereid.gateway.bodies import read_as
from nereid.gateway.openai import chat, completions, models
from nereid.gateway.openai.fields import prompts_in
from nereid.gateway.request_context import RequestContext


async def render_chat(context: RequestContext) -> Any:
    request = read_as(chat.ChatRequest, context.body, chat.NO_OP_VALUES)
    card, conversation = await models.find(context, request.model), request.conversation()
    messages, rendering = await chat_prompt(context, card, conversation)
    options = request.options(card, None) | rendering
    return {"token_ids": await context.model.client.tokenize(messages, options)}


async def render_completions(context: RequestContext) -> Any:
    request = read_as(completions.CompletionRequest, context.body, completions.NO_OP_VALUES)
    options = request.options(await models.find(context, request.model), None)
    return [
        {"token_ids": await context.model.client.tokenize(prompt, options)}
        for prompt in prompts_in("prompt", request.prompt, completions.MAX_PROMPTS)
    ]
