"""`/v1/embeddings`."""

import base64
from typing import Any, Literal

import msgspec

from nereid.gateway import large_replies
from nereid.gateway.api_error import ApiError
from nereid.gateway.bodies import read_as
from nereid.gateway.openai import models
from nereid.gateway.openai.fields import BaseRequest, prompts_in
from nereid.gateway.request_context import RequestContext
from nereid_client import InvalidRequest

MAX_INPUTS = 2048
FOREIGN_IDS = (
    "Ids must be those of this model's tokenizer. LangChain's OpenAIEmbeddings sends OpenAI's, "
    "unless it is given check_embedding_ctx_length=False"
)


class EmbeddingRequest(BaseRequest, kw_only=True):
    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    add_special_tokens: bool = True
    pooling: str | None = None
    normalize: bool = True  # OpenAI's have length 1, and its users take dot products for cosines


async def embed(context: RequestContext) -> Any:
    request = read_as(EmbeddingRequest, context.body)
    prompts = prompts_in("input", request.input, MAX_INPUTS)
    context.field_names = {"text_input": "input", "input_ids": "input"}
    card = await models.find(context, request.model)
    options = request.shared_options(card.context_length) | context.common_options
    options |= {"pooling": request.pooling, "normalize": request.normalize}
    options["add_special_tokens"] = request.add_special_tokens
    try:
        embeddings = await context.model.embed(prompts, options, context.arrived)
    except InvalidRequest as error:
        if "input_ids: " in str(error):
            error.args = (f"{error}. {FOREIGN_IDS}",)
        raise
    if request.dimensions not in (None, size := len(embeddings[0].vector)):
        raise ApiError(f"dimensions: this model's vectors have {size}, and cannot be shortened")
    vectors = await large_replies.build(
        size * len(embeddings),
        lambda: [_encoded(each.vector, request.encoding_format) for each in embeddings],
    )
    count = sum(each.prompt_tokens for each in embeddings)
    return {
        "object": "list",
        "data": [
            {"object": "embedding", "index": at, "embedding": x} for at, x in enumerate(vectors)
        ],
        "model": card.name,
        "usage": {"prompt_tokens": count, "total_tokens": count},
    }


def _encoded(vector: Any, form: str) -> msgspec.Raw | str:
    if form == "float":
        return msgspec.Raw(msgspec.json.encode(vector.tolist()))
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()
