"""`/v1/models`, and the check of a request's `model`."""

import time
from typing import Any

from nereid.gateway.exchange import Exchange
from nereid.gateway.failures import Failure
from nereid_client import ModelCard

# What clients send when they have no name: TGI's manual, huggingface_hub, Triton's own frontend.
PLACEHOLDERS = ("", "tgi", "dummy", "ensemble")
STARTED = int(time.time())


async def find(exchange: Exchange, name: str) -> ModelCard:
    card = await exchange.model.card()
    if name != card.name and name not in PLACEHOLDERS:
        message = f"model: this server has {card.name!r}, not {name[:200]!r}"
        raise Failure(message, 404, "model_not_found")
    return card


async def list_models(exchange: Exchange) -> Any:
    return {"object": "list", "data": [_entry(await exchange.model.card())]}


async def show_model(exchange: Exchange) -> Any:
    return _entry(await find(exchange, exchange.request.path_params["name"]))


def _entry(card: ModelCard) -> Any:
    return {
        "id": card.name,
        "object": "model",
        "created": STARTED,
        "owned_by": "nereid",
        "max_model_len": card.context_length,
    }
