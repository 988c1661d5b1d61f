"""vLLM's two routes, which load and unload LoRA adapters."""

from nereid.gateway.api_error import ApiError
from nereid.gateway.bodies import StrictBody, read_as
from nereid.gateway.request_context import RawResponse, RequestContext


class LoadRequest(StrictBody):
    lora_name: str
    lora_path: str
    load_inplace: bool = False


class UnloadRequest(StrictBody):
    lora_name: str
    lora_int_id: int | None = None  # vLLM's own number for it, which it does not read either


async def load(context: RequestContext) -> RawResponse:
    request = read_as(LoadRequest, context.body)
    await context.model.client.load_lora(request.lora_name, request.lora_path, request.load_inplace)
    return _done(request.lora_name, "added")


async def unload(context: RequestContext) -> RawResponse:
    name = read_as(UnloadRequest, context.body).lora_name
    if name not in (await context.model.card(max_age=0)).loras:
        message = f"lora_name: this server has no adapter {name[:200]!r}"
        raise ApiError(message, 404, "model_not_found")
    await context.model.client.unload_lora(name)
    return _done(name, "removed")


def _done(name: str, change: str) -> RawResponse:
    """The answer has vLLM's wording, which scripts look for."""
    text = f"Success: LoRA adapter '{name}' {change} successfully."
    return RawResponse(text.encode(), "text/plain; charset=utf-8")
