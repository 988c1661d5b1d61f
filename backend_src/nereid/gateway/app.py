"""The gateway's Starlette application, and its table of routes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from nereid.gateway import tgi
from nereid.gateway.api_error import ApiError
from nereid.gateway.model import ServedModel, tls_of
from nereid.gateway.openai import chat, completions, embeddings, errors, models
from nereid.gateway.request_context import Endpoint
from nereid.settings import Settings
from nereid_client import AsyncClient

OPENAI = {
    ("GET", "/v1/models"): models.list_models,
    ("GET", "/v1/models/"): models.list_models,
    ("GET", "/v1/models/{name:path}"): models.show_model,
    ("POST", "/v1/completions"): completions.complete,
    ("POST", "/v1/chat/completions"): chat.chat,
    ("POST", "/v1/embeddings"): embeddings.embed,
}
TGI = {
    ("POST", "/"): tgi.generate_either,
    ("POST", "/generate"): tgi.generate,
    ("POST", "/generate_stream"): tgi.generate_stream,
    ("GET", "/info"): tgi.info,
    ("GET", "/health"): tgi.health,
}


def make_app(settings: Settings) -> Starlette:
    if tls := tls_of(settings):
        tls.credentials()  # so that a missing file is one clear line at the start

    @asynccontextmanager
    async def connected(app: Starlette) -> AsyncIterator[dict[str, ServedModel]]:
        key = settings.api_key or ""
        async with AsyncClient(settings.triton_address, api_key=key, tls=tls) as client:
            yield {"model": ServedModel(client)}

    routes = [
        Route(
            path,
            Endpoint(handler, format_error, settings, needs_key=path != "/health"),
            methods=[method],
        )
        for table, format_error in ((OPENAI, errors.format_error), (TGI, tgi.format_error))
        for (method, path), handler in table.items()
    ]
    unknown = dict.fromkeys((404, 405), _no_such_route)
    return Starlette(routes=routes, exception_handlers=unknown, lifespan=connected)


async def _no_such_route(request: Request, error: Any) -> Response:
    failure = ApiError(
        f"no route for {request.method} {request.scope['path']:.200}",
        error.status_code,
        "unknown_url",
    )
    status, body = errors.format_error(failure)
    return JSONResponse(body, status, error.headers)
