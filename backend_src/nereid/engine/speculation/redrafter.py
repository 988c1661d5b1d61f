"""ReDrafter: a beam search by one head, over the model's state and a recurrent one of the draft."""

from typing import Any

import torch
from torch import Tensor

from nereid.engine.runners.base import to_host
from nereid.engine.speculation.drafter import DraftRequest, Guesses, Pick, likeliest
from nereid.engine.speculation.state_heads import StateHeads
from nereid.model.decoder import Decoder
from nereid.model.weights.stored import Weights


class ReDrafter(StateHeads):
    name = "redrafter"
    levels = 4

    def __init__(self, config: dict[str, Any], weights: Weights, target: Decoder) -> None:
        super().__init__(target)
        hidden, vocab = target.spec.hidden_size, target.spec.vocab_size
        size, depth = config["exit_dim"], config["num_draft_layers"]
        self._projection = self._recurrence = None
        if size != 2 * hidden:
            self._projection = self.load(weights, "input_proj", size, 2 * hidden)
        if config.get("rnn"):
            self._recurrence = (
                self.load(weights, "rnn_w", hidden, hidden, biased=False),
                self.load(weights, "rnn_u", hidden, hidden),
            )
        self._blocks = [self.load(weights, f"lm_head.{i}.linear", size, size) for i in range(depth)]
        self._head = self.load(weights, f"lm_head.{depth}", vocab, size, biased=False)

    def propose_from(self, asks: list[DraftRequest], states: Tensor) -> None:
        ops, row_of = self.ops, {ask: row for row, ask in enumerate(asks)}
        memories: dict[Pick, Tensor] = {}

        def expand(level: int, picks: list[Pick]) -> list[Guesses]:
            tokens = [ask.token_at(node) for ask, node in picks]
            ids = torch.tensor(tokens, dtype=torch.int32, device=ops.device)
            earlier = torch.zeros_like(states)
            if level:
                earlier = torch.stack([memories[ask, ask.tree.parents[n]] for ask, n in picks])
            memory = self._remember(earlier, ops.lookup(self.target.embedding, ids))
            memories.update(zip(picks, memory, strict=True))
            x = torch.cat([states[[row_of[ask] for ask, _ in picks]], memory], dim=1)
            if self._projection:
                x = ops.linear(x, self._projection)
            logits = to_host(ops.linear(self.through(self._blocks, x), self._head))
            return [likeliest(row) for row in logits]

        self.grow(asks, expand)

    def _remember(self, memory: Tensor, embedded: Tensor) -> Tensor:
        if not self._recurrence:
            return memory + embedded
        of_token, of_memory = self._recurrence
        mixed = self.ops.linear(embedded, of_token, residual=self.ops.linear(memory, of_memory))
        return self.ops.activate(mixed, "silu", gated=False)
