"""The client, and two calls to `preprocessing` that only the gateway makes."""

import msgspec

from nereid_client import AsyncClient, Prompt, wire
from nereid_client.tensors import read_arrays

TIMEOUT_SECONDS = 60


class TritonClient(AsyncClient):
    async def count_tokens(self, prompt: Prompt, truncate: int | None) -> int:
        request = wire.make_request(prompt, {"truncate": truncate}, False, "preprocessing")
        request.outputs.add(name="input_ids")
        return int(read_arrays(await self._infer(request, None))["input_ids"].size)

    async def add_to_metrics(self, counts: dict[str, int]) -> None:
        """They travel as the text of a request for the model's card, which needs none."""
        request = wire.make_request(
            msgspec.json.encode(counts).decode(), {}, False, "preprocessing"
        )
        request.outputs.add(name="model_card")
        await self._infer(request, TIMEOUT_SECONDS)
