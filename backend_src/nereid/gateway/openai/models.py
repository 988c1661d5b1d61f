"""`/v1/models`, and the check of a request's `model`."""

import time
from dataclasses import replace
from typing import Any

from nereid.gateway.api_error import ApiError
from nereid.gateway.request_context import RequestContext
from nereid_client import ModelCard

# What clients send when they have no name: TGI's manual, huggingface_hub, Triton's own frontend.
PLACEHOLDERS = ("", "tgi", "dummy", "ensemble")
STARTED = int(time.time())


async def find(context: RequestContext, name: str) -> ModelCard:
    """Checks a request's `model`, and returns the card. An adapter is noted in the context."""
    card = await context.model.card()
    if name not in (*_names(card), *PLACEHOLDERS):
        card = await context.model.card(max_age=0)  # it may just have been loaded
    context.context_length = card.context_length
    if name in card.loras:
        context.lora_name, context.field_names["lora_name"] = name, "model"
        return replace(card, name=name)
    if name not in (*_names(card), *PLACEHOLDERS):
        others = " and the adapters in /v1/models" if card.loras else ""
        message = f"model: this server has {card.name!r}{others}, not {name[:200]!r}"
        raise ApiError(message, 404, "model_not_found")
    return card


async def list_models(context: RequestContext) -> Any:
    card = await context.model.card(max_age=0)
    return {"object": "list", "data": [_entry(card, name) for name in _names(card)]}


async def show_model(context: RequestContext) -> Any:
    asked = context.request.path_params["name"]
    found = await find(context, asked)
    return _entry(await context.model.card(), asked if asked in found.aliases else found.name)


def _names(card: ModelCard) -> tuple[str, ...]:
    return card.name, *card.aliases, *card.loras


def _entry(card: ModelCard, name: str) -> Any:
    entry = {
        "id": name,
        "object": "model",
        "created": STARTED,
        "owned_by": "nereid",
        "max_model_len": card.context_length,
    }
    return entry | {"parent": card.name} if name in card.loras else entry
