"""The routes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from starlette.applications import Starlette
from starlette.routing import Route

from nereid.gateway.exchange import Endpoint, Exchange
from nereid.gateway.failures import Failure
from nereid.gateway.model import Model, tls_of
from nereid.settings import Settings
from nereid_client import AsyncClient


def make_app(settings: Settings) -> Starlette:
    if tls := tls_of(settings):
        tls.credentials()  # so that a missing file is one clear line at the start

    @asynccontextmanager
    async def connected(app: Starlette) -> AsyncIterator[dict[str, Model]]:
        key = settings.api_key or ""
        async with AsyncClient(settings.triton_address, api_key=key, tls=tls) as client:
            yield {"model": Model(client)}

    wording = lambda failure: (failure.status, {"error": failure.message})  # noqa: E731
    routes = [Route("/health", Endpoint(_health, wording, settings, False), methods=["GET"])]
    return Starlette(routes=routes, lifespan=connected)


async def _health(exchange: Exchange) -> Any:
    if not await exchange.model.is_serving():
        raise Failure("the model is not ready", 503, "unavailable")
    return {"status": "ok"}
