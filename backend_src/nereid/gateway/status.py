"""`/version`, and Triton's `/metrics` on the API's port, where vLLM's dashboards look for them."""

from importlib.metadata import version
from typing import Any

import aiohttp

from nereid.gateway.api_error import ApiError
from nereid.gateway.request_context import RawResponse, RequestContext
from nereid_client.connection import address_of

VERSION = version("nereid-llm")
METRICS_TIMEOUT = aiohttp.ClientTimeout(total=5)
BACKLOG_GAUGE = b"""# HELP nereid_gateway_backlog_bytes Output that clients have not yet read
# TYPE nereid_gateway_backlog_bytes gauge
nereid_gateway_backlog_bytes %d
"""


async def show_version(context: RequestContext) -> Any:
    return {"version": VERSION}


async def relay_metrics(context: RequestContext) -> RawResponse:
    settings = context.settings
    host = address_of(settings.triton_address).rpartition(":")[0]
    url = settings.metrics_url or f"http://{host}:{settings.metrics_port}/metrics"
    try:
        async with aiohttp.request(
            "GET", url, timeout=METRICS_TIMEOUT, raise_for_status=True, allow_redirects=False
        ) as page:
            own = BACKLOG_GAUGE % context.request.state.unread.bytes_in_all_workers()
            return RawResponse(await page.read() + own, "text/plain; version=0.0.4; charset=utf-8")
    except (aiohttp.ClientError, TimeoutError):
        message = "Triton's metrics cannot be read; --metrics-url says where they are"
        raise ApiError(message, 503, "unavailable") from None
