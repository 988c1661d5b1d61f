"""The gateway's Starlette application, and its table of routes."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from nereid.gateway import status, tgi
from nereid.gateway.admission import BodyBudget, QueueLimit
from nereid.gateway.anthropic import errors as anthropic_errors
from nereid.gateway.anthropic import routes as messages
from nereid.gateway.api_error import ApiError
from nereid.gateway.endpoint import Endpoint
from nereid.gateway.images import ImageLoader, new_session, parse_hosts
from nereid.gateway.inboxes import UnreadParts
from nereid.gateway.model import ServedModel, tls_of
from nereid.gateway.openai import (
    chat,
    completions,
    embeddings,
    errors,
    loras,
    models,
    render,
    tokens,
)
from nereid.gateway.openai.responses import routes as responses
from nereid.gateway.openai.responses.store import ResponseStore
from nereid.gateway.origins import parse_origins
from nereid.gateway.refusals import Refusals
from nereid.gateway.request_context import request_id_of
from nereid.gateway.triton_client import TritonClient
from nereid.gateway.workers import Workers
from nereid.settings import Settings

OPENAI = {
    ("GET", "/v1/models"): models.list_models,
    ("GET", "/v1/models/"): models.list_models,
    ("GET", "/v1/models/{name:path}"): models.show_model,
    ("POST", "/v1/completions"): completions.complete,
    ("POST", "/v1/chat/completions"): chat.chat,
    ("POST", "/v1/completions/render"): render.render_completions,
    ("POST", "/v1/chat/completions/render"): render.render_chat,
    ("POST", "/v1/embeddings"): embeddings.embed,
    ("POST", "/v1/load_lora_adapter"): loras.load,
    ("POST", "/v1/unload_lora_adapter"): loras.unload,
    ("POST", "/v1/responses"): responses.create,
    ("GET", "/v1/responses/{id}"): responses.show,
    ("DELETE", "/v1/responses/{id}"): responses.delete,
    ("POST", "/tokenize"): tokens.tokenize,
    ("POST", "/detokenize"): tokens.detokenize,
    ("GET", "/version"): status.show_version,
    ("GET", "/metrics"): status.relay_metrics,
}
ANTHROPIC = {
    ("POST", "/v1/messages"): messages.create,
    ("POST", "/v1/messages/count_tokens"): messages.count_tokens,
}
TGI = {
    ("POST", "/"): tgi.generate_either,
    ("POST", "/generate"): tgi.generate,
    ("POST", "/generate_stream"): tgi.generate_stream,
    ("GET", "/info"): tgi.info,
    ("GET", "/health"): tgi.health,
}


def make_app(settings: Settings, workers: Workers) -> Starlette:
    # These are checked before any worker starts, so that a bad one gives a single clear line.
    if tls := tls_of(settings):
        tls.credentials()
    parse_hosts(settings.image_hosts)
    queue_limit, bodies = QueueLimit(workers), BodyBudget(settings.max_body_bytes, workers)
    stored, unread = ResponseStore(settings.max_stored_bytes), UnreadParts(workers)

    @asynccontextmanager
    async def connected(app: Starlette) -> AsyncIterator[dict[str, Any]]:
        key = settings.api_key or ""
        async with (
            TritonClient(settings.triton_address, unread, api_key=key, tls=tls) as client,
            new_session() as session,
        ):
            refusals = Refusals(client, is_logged=settings.log_requests != "off")
            reporting = asyncio.create_task(refusals.keep_reporting())
            model = ServedModel(client, queue_limit)
            state = {"model": model, "refusals": refusals, "bodies": bodies, "responses": stored}
            yield state | {"images": ImageLoader(settings, session), "unread": unread}
            reporting.cancel()

    routes = [
        Route(
            path,
            Endpoint(handler, format_error, settings, is_probe=path == "/health"),
            methods=[method],
        )
        for table, format_error in (
            (OPENAI, errors.format_error),
            (ANTHROPIC, anthropic_errors.format_error),
            (TGI, tgi.format_error),
        )
        for (method, path), handler in table.items()
    ]
    unknown = dict.fromkeys((404, 405), _no_such_route)
    cors = Middleware(
        CORSMiddleware,
        allow_origins=(origins := parse_origins(settings.allowed_origins)),
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["x-request-id", "retry-after"],
    )
    middleware = [cors] if origins else []
    return Starlette(
        routes=routes, middleware=middleware, exception_handlers=unknown, lifespan=connected
    )


async def _no_such_route(request: Request, error: Any) -> Response:
    failure = ApiError(
        f"no route for {request.method} {request.scope['path']:.200}",
        error.status_code,
        "unknown_url",
    )
    is_anthropic = request.scope["path"].startswith("/v1/messages")
    code, body = (anthropic_errors if is_anthropic else errors).format_error(failure)
    request_id = request_id_of(request)
    if request.scope["path"] != "/health":  # where the supervisor looks for a sign of life
        request.state.refusals.record(request_id, failure)
    return JSONResponse(body, code, {"x-request-id": request_id, **(error.headers or {})})
