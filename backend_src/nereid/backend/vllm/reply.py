"""A reply whose responses are those of vLLM's backend: each has an element for every sequence."""

from collections import defaultdict
from typing import Any

import msgspec
import numpy as np
from msgspec import structs

from nereid.backend.reply import Reply
from nereid.backend.responses import response_from_arrays
from nereid.backend.tensors import TensorSpec
from nereid.backend.vllm import config
from nereid.backend.vllm.sampling import in_vllm_terms
from nereid.engine.outputs import Alternatives, Output
from nereid.text.tokenizer import Tokenizer

FINISH_REASONS = {"length": "length", "eos": "stop", "stop": "stop"}


class VllmReply(Reply):
    def __init__(self, request: Any, tokenizer: Tokenizer, max_log_probs: int) -> None:
        super().__init__(request, tokenizer, max_log_probs)
        self.echo = ""
        self.additional_outputs: list[TensorSpec] = []
        self.listed_log_probs: int | None = None  # at each position, besides the chosen token's
        self._reasons: dict[int, str] = {}
        self._positions: dict[int, list[msgspec.Raw]] = defaultdict(list)  # unsent, by sequence

    def add(self, output: Output) -> bool:
        # Encoded as they come, since all of a long reply's at once would hold up other streams.
        if self.listed_log_probs is not None:
            places = zip(output.ids, output.log_probs, output.alternatives, strict=True)
            self._positions[output.index] += (
                msgspec.Raw(msgspec.json.encode(self._position_log_probs(*x))) for x in places
            )
            output.alternatives = []
        return super().add(output)

    def fail(self, failure: Output) -> None:
        super().fail(structs.replace(failure, error=in_vllm_terms(failure.error)))

    def _respond(self, outputs: list[Output]) -> None:
        by_index = {output.index: output for output in outputs}
        sequences = [
            self._values(by_index.get(index) or Output(self.id, index))
            for index in range(self.options.num_return_sequences)
        ]
        arrays = {}
        for tensor in (config.TEXT_OUTPUT, *self.additional_outputs):
            column = [values[tensor.name] for values in sequences[: None if tensor.rank else 1]]
            arrays[tensor.name] = np.array(column, tensor.dtype)
        self._send(response_from_arrays(arrays), any(output.is_last for output in outputs))

    def _values(self, output: Output) -> dict[str, Any]:
        skips_special = self.delivery.skip_special_tokens
        text = self._next_delta(output).text(self._tokenizer, skips_special) if output.ids else ""
        if output.finish_reason:
            self._reasons[output.index] = FINISH_REASONS[output.finish_reason]
        return {
            "text_output": (self.echo + text).encode(),
            "finish_reason": self._reasons.get(output.index, "None").encode(),
            "cumulative_logprob": self._sequences[output.index].log_prob,
            "logprobs": msgspec.json.encode(self._log_probs(output)),
            "num_input_tokens": len(self.prompt),
            "num_output_tokens": len(output.ids),
        }

    def _log_probs(self, output: Output) -> list[msgspec.Raw] | None:
        if self.listed_log_probs is None:
            return None
        return self._positions.pop(output.index, []) if output.ids else []

    def _position_log_probs(
        self, chosen: int, chosen_log_prob: float, likeliest: Alternatives
    ) -> dict[int, Any]:
        # The engine ranks only the likeliest. A chosen token that is not among them has no rank.
        ranks = {token: {"rank": rank} for rank, (token, _) in enumerate(likeliest, 1)}
        return {
            token: {
                "logprob": log_prob,
                **ranks.get(token, {}),
                "decoded_token": self._token_text(token),
            }
            for token, log_prob in [(chosen, chosen_log_prob), *likeliest[: self.listed_log_probs]]
        }

    def _token_text(self, token: int) -> str:
        return self._tokenizer.token_bytes(token).decode(errors="replace")
