"""Medusa and ReDrafter, for training."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nereid.training.student import (
    Prediction,
    RescaledLinear,
    Student,
    Teacher,
    TrainingBatch,
    ahead,
)


class MedusaStudent(Student):
    """Medusa's heads, saved in vLLM's format, which lets them have a short vocabulary."""

    depth = 4

    def __init__(self, teacher: Teacher) -> None:
        super().__init__()
        self._teacher, hidden = teacher, teacher.spec.hidden_size
        self.blocks, self.lm_heads = nn.ModuleList(), nn.ModuleList()
        for _ in range(self.depth):
            layers = nn.ModuleList([RescaledLinear(teacher.state_sizes, hidden)])
            self.blocks.append(nn.ModuleDict({"layers": layers}))
            head = RescaledLinear(teacher.state_sizes, len(teacher.vocabulary), bias=False)
            nn.init.zeros_(head.weight)
            self.lm_heads.append(head)

    def guesses(self, batch: TrainingBatch) -> Iterator[Prediction]:
        states = batch.states[batch.starts]
        for index, head in enumerate(self.lm_heads):
            block = self.get_submodule(f"blocks.{index}.layers.0")
            yield Prediction(head(states + F.silu(block(states))))

    def config(self) -> dict[str, Any]:
        return {
            "model_type": "medusa",
            "architectures": ["MedusaModel"],
            "hidden_size": self._teacher.spec.hidden_size,
            "vocab_size": self._teacher.spec.vocab_size,
            "truncated_vocab_size": len(self._teacher.vocabulary),
            "num_heads": self.depth,
            "num_hidden_layers": 1,
            "medusa_fc_bias": True,
        }

    def extra_tensors(self) -> dict[str, Tensor]:
        return {"token_map": self._teacher.vocabulary}


class ReDrafterStudent(Student):
    """ReDrafter with the model's head as its last matrix, so the rest learns a model's state."""

    BLOCKS = 2

    def __init__(self, teacher: Teacher) -> None:
        super().__init__()
        self._teacher, self._head = teacher, teacher.short_head
        hidden = teacher.spec.hidden_size
        self.rnn_w = RescaledLinear(teacher.embedding_sizes, hidden, bias=False)
        self.rnn_u = nn.Linear(hidden, hidden)
        self.input_proj = RescaledLinear(
            torch.cat([teacher.state_sizes, torch.ones(hidden)]), hidden
        )
        self.lm_head = nn.ModuleList(
            nn.ModuleDict({"linear": nn.Linear(hidden, hidden)}) for _ in range(self.BLOCKS)
        )

    def guesses(self, batch: TrainingBatch) -> Iterator[Prediction]:
        states = batch.states[batch.starts]
        memory = torch.zeros_like(states)
        for depth in range(self.depth):
            embedded = self._teacher.embedding[ahead(batch.tokens, depth)[batch.starts]]
            memory = F.silu(self.rnn_w(embedded) + self.rnn_u(memory))
            x = self.input_proj(torch.cat([states, memory], dim=1))
            for index in range(self.BLOCKS):
                x = x + F.silu(self.get_submodule(f"lm_head.{index}.linear")(x))
            yield Prediction(F.linear(x, self._head), x)

    def config(self) -> dict[str, Any]:
        spec = self._teacher.spec
        return {
            "model_type": "recurrent_drafting_drafter",
            "vocab_size": spec.vocab_size,
            "hidden_size": spec.hidden_size,
            "exit_dim": spec.hidden_size,
            "num_draft_layers": self.BLOCKS,
            "num_lookback_tokens": 1,
            "rnn": True,
        }

    def extra_tensors(self) -> dict[str, Tensor]:
        return {f"lm_head.{self.BLOCKS}.weight": self._teacher.head}
