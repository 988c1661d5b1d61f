"""Medusa: head h guesses the token h + 2 places after a state, whatever lies between."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from nereid.engine.runners.base import to_host
from nereid.engine.speculation.drafter import DraftRequest, Guesses, Pick, likeliest
from nereid.engine.speculation.state_heads import StateHeads
from nereid.errors import StartupError
from nereid.model.decoder import Decoder
from nereid.model.weights.stored import Weights
from nereid.ops.interface import Matrix

MedusaHead = tuple[list[Matrix], Matrix]  # its blocks, and its output layer


class Medusa(StateHeads):
    name = "medusa"
    width = 8  # a head's guesses serve every parent, so width is free

    def __init__(self, config: dict[str, Any], weights: Weights, target: Decoder) -> None:
        super().__init__(target)
        self._token_map: NDArray[np.int64] | None = None
        load = self._load_vllm if "blocks.0.layers.0.weight" in weights else self._load_original
        self._heads = load(config, weights)
        if not self._heads:
            raise StartupError("it has no tensor 0.0.linear.weight or blocks.0.layers.0.weight")
        self.levels = len(self._heads)

    def propose_from(self, asks: list[DraftRequest], states: Tensor) -> None:
        def expand(level: int, picks: list[Pick]) -> list[Guesses]:
            blocks, head = self._heads[level]
            logits = to_host(self.ops.linear(self.through(blocks, states), head))
            guesses = [likeliest(row, self._token_map) for row in logits]
            by_ask = dict(zip(asks, guesses, strict=True))
            return [by_ask[ask] for ask, _ in picks]

        self.grow(asks, expand)

    def _load_original(self, config: dict[str, Any], weights: Weights) -> list[MedusaHead]:
        hidden, vocab = self.target.spec.hidden_size, self.target.spec.vocab_size
        depth, heads = config.get("medusa_num_layers", 1), list[MedusaHead]()
        has_outputs = f"0.{depth}.weight" in weights
        # Counted from the tensors, because published configs give too few.
        while f"{(h := len(heads))}.0.linear.weight" in weights:
            blocks = [self.load(weights, f"{h}.{i}.linear", hidden, hidden) for i in range(depth)]
            head = self.target.head
            if has_outputs:
                head = self.load(weights, f"{h}.{depth}", vocab, hidden, biased=False)
            heads.append((blocks, head))
        return heads

    def _load_vllm(self, config: dict[str, Any], weights: Weights) -> list[MedusaHead]:
        hidden, vocab = self.target.spec.hidden_size, self.target.spec.vocab_size
        kept = config.get("truncated_vocab_size") or vocab
        if kept < vocab:
            self._token_map = weights.take_ids("token_map", kept, below=vocab)
        elif "token_map" in weights:
            weights.take("token_map", *weights.shape("token_map"))  # unused, as in vLLM

        def output(module: str) -> Matrix:
            name = f"{module}.weight"
            if self._token_map is not None and weights.shape(name)[0] == vocab:
                return self.ops.matrix(weights.take(name, vocab, hidden)[self._token_map])
            return self.ops.matrix(weights.take(name, kept, hidden))

        shared = None
        if config.get("original_lm_head"):
            shared = output("lm_head" if "lm_head.weight" in weights else "lm_heads.0")
        biased, depth = config.get("medusa_fc_bias", False), config.get("num_hidden_layers", 1)
        heads: list[MedusaHead] = []
        while f"blocks.{len(heads)}.layers.0.weight" in weights:
            modules = [f"blocks.{len(heads)}.layers.{i}" for i in range(depth)]
            blocks = [self.load(weights, module, hidden, hidden, biased) for module in modules]
            heads.append((blocks, shared or output(f"lm_heads.{len(heads)}")))
        return heads
