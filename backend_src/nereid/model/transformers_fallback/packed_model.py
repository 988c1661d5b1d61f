"""Runs transformers' modules on a packed step, as if its tokens were one sequence."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nereid.model.transformers_fallback.probe import ModelProbe
from nereid.model.transformers_fallback.skeleton import Skeleton
from nereid.ops.interface import Attention, Batch


@dataclass(frozen=True)
class PackedModel:
    skeleton: Skeleton
    probe: ModelProbe

    def states(self, batch: Batch, attend: Callable[[int, Attention, Tensor], Tensor]) -> Tensor:
        """Gives every row's final state. `attend` takes a layer's number, attention and qkv."""
        layers = enumerate(self.probe.attentions.values())

        def hook(module: Any, queries: Tensor, keys: Tensor, values: Tensor, *_: Any) -> Tensor:
            index, attention = next(layers)
            width = attention.head_dim
            parts = [
                F.pad(part[0].transpose(0, 1), (0, width - part.shape[-1]))
                for part in (queries, keys, values)
            ]
            mixed = attend(index, attention, torch.cat(parts, 1).flatten(1)).float()
            return mixed.view(1, len(mixed), -1, width)[..., : values.shape[-1]].contiguous()

        body = self.skeleton.model.get_submodule(self.probe.body)
        tokens, positions = batch.tokens.long()[None], batch.positions.long()[None]
        with self.skeleton.attending(hook), torch.no_grad():
            output = body(input_ids=tokens, position_ids=positions, use_cache=False)
        states: Tensor = output.last_hidden_state[0]
        return states

    def logits(self, states: Tensor) -> Tensor:
        """Runs the model with its body bypassed, as each scales or caps logits in its own way."""
        body = self.skeleton.model.get_submodule(self.probe.body)
        body.forward = lambda *_, **__: self.probe.output_type(last_hidden_state=states[None])
        try:
            with torch.no_grad():
                tokens = torch.zeros(1, len(states), dtype=torch.long, device=states.device)
                logits: Tensor = self.skeleton.model(input_ids=tokens, use_cache=False).logits[0]
        finally:
            del body.forward
        return logits
