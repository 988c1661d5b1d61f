"""`/v1/models`, and the check of a request's `model`."""

import time
from typing import Any

from nereid.gateway.api_error import ApiError
from nereid.gateway.request_context import RequestContext
from nereid_client import ModelCard

# What clients send when they have no name: TGI's manual, huggingface_hub, Triton's own frontend.
PLACEHOLDERS = ("", "tgi", "dummy", "ensemble")
STARTED = int(time.time())


async def find(context: RequestContext, name: str) -> ModelCard:
    card = await context.model.card()
    if name != card.name and name not in PLACEHOLDERS:
        message = f"model: this server has {card.name!r}, not {name[:200]!r}"
        raise ApiError(message, 404, "model_not_found")
    return card


async def list_models(context: RequestContext) -> Any:
    return {"object": "list", "data": [_entry(await context.model.card())]}


async def show_model(context: RequestContext) -> Any:
    return _entry(await find(context, context.request.path_params["name"]))


def _entry(card: ModelCard) -> Any:
    return {
        "id": card.name,
        "object": "model",
        "created": STARTED,
        "owned_by": "nereid",
        "max_model_len": card.context_length,
    }
