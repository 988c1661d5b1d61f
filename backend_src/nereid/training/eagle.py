"""EAGLE and EAGLE 3, for training. Each pass after the first reads the last one's own output."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nereid.model.families.eagle import EAGLE3_IDENTITY, EAGLE_IDENTITY
from nereid.training.student import (
    Prediction,
    RescaledLinear,
    Student,
    Teacher,
    TrainingBatch,
    ahead,
)

ROPE_THETA = 10000.0
EPS = 1e-5


class DraftLayer(nn.Module):
    """A decoder layer without its first norm."""

    def __init__(self, teacher: Teacher, inputs: int) -> None:
        super().__init__()
        self._spec = spec = teacher.attention
        hidden, mlp = teacher.spec.hidden_size, teacher.mlp_size
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self.self_attn = _projections(
            q=(inputs, queries), k=(inputs, keys), v=(inputs, keys), o=(queries, hidden)
        )
        self.mlp = _projections(gate=(hidden, mlp), up=(hidden, mlp), down=(mlp, hidden))
        self.post_attention_layernorm = nn.RMSNorm(hidden, EPS)

    def forward(self, x: Tensor, residual: Tensor, passes: list[tuple[Tensor, Tensor]]) -> Tensor:
        """A row sees the first pass up to itself, and in later passes only itself."""
        length, attention = x.shape[1], self.self_attn
        queries, keys, values = (
            attention[f"{name}_proj"](x).unflatten(2, (-1, self._spec.head_dim)).transpose(1, 2)
            for name in "qkv"
        )
        positions = torch.arange(length, device=x.device) + len(passes)
        passes.append((_rotate(keys, positions), values))
        own = torch.eye(length, dtype=torch.bool, device=x.device)
        attended = F.scaled_dot_product_attention(
            _rotate(queries, positions),
            torch.cat([keys for keys, _ in passes], dim=2),
            torch.cat([values for _, values in passes], dim=2),
            attn_mask=torch.cat([torch.ones_like(own).tril(), *[own] * (len(passes) - 1)], dim=1),
            enable_gqa=True,
        )
        hidden = residual + attention["o_proj"](attended.transpose(1, 2).flatten(2))
        x = self.post_attention_layernorm(hidden)
        gated = F.silu(self.mlp["gate_proj"](x)) * self.mlp["up_proj"](x)
        result: Tensor = hidden + self.mlp["down_proj"](gated)
        return result


class EagleStudent(Student):
    depth = 2

    def __init__(self, teacher: Teacher) -> None:
        super().__init__()
        self._teacher, self._head = teacher, teacher.short_head
        hidden = teacher.spec.hidden_size
        self.fc = RescaledLinear(torch.cat([teacher.embedding_sizes, teacher.state_sizes]), hidden)
        self.layers = nn.ModuleList([DraftLayer(teacher, hidden)])

    def guesses(self, batch: TrainingBatch) -> Iterator[Prediction]:
        features, passes = batch.states, list[tuple[Tensor, Tensor]]()
        for depth in range(self.depth):
            embedded = self._teacher.embedding[ahead(batch.tokens, depth)]
            x = self.fc(torch.cat([embedded, features], dim=2))
            features = self.layers[0](x, x, passes)
            yield Prediction(F.linear(features[batch.starts], self._head), features[batch.starts])

    def config(self) -> dict[str, Any]:
        return _layer_config(self._teacher) | EAGLE_IDENTITY | {"bias": True}

    def extra_tensors(self) -> dict[str, Tensor]:
        return {"embed_tokens.weight": self._teacher.embedding}


class Eagle3Student(Student):
    depth = 2

    def __init__(self, teacher: Teacher) -> None:
        super().__init__()
        self._teacher, self._head = teacher, teacher.short_head
        hidden = teacher.spec.hidden_size
        self.fc = RescaledLinear(teacher.sizes[hidden:], hidden, bias=False)
        self.midlayer = DraftLayer(teacher, 2 * hidden)
        self.midlayer.input_layernorm = nn.RMSNorm(hidden, EPS)
        self.midlayer.hidden_norm = nn.RMSNorm(hidden, EPS)
        self.norm = nn.RMSNorm(hidden, EPS)
        self.norm.weight.data.copy_(teacher.state_sizes)

    def guesses(self, batch: TrainingBatch) -> Iterator[Prediction]:
        features, passes = self.fc(batch.taps), list[tuple[Tensor, Tensor]]()
        norms = [self.midlayer.get_submodule(name) for name in ("input_layernorm", "hidden_norm")]
        for depth in range(self.depth):
            embedded = self._teacher.embedding[ahead(batch.tokens, depth)]
            x = torch.cat([norms[0](embedded), norms[1](features)], dim=2)
            features = self.midlayer(x, features, passes)
            state = self.norm(features[batch.starts])
            yield Prediction(F.linear(state, self._head), state)

    def config(self) -> dict[str, Any]:
        return (
            _layer_config(self._teacher)
            | EAGLE3_IDENTITY
            | {
                "draft_vocab_size": len(self._teacher.vocabulary),
                "eagle_aux_hidden_state_layer_ids": self._teacher.taps,
            }
        )

    def extra_tensors(self) -> dict[str, Tensor]:
        vocabulary = self._teacher.vocabulary.cpu()
        return {
            "lm_head.weight": self._head,
            "d2t": vocabulary - torch.arange(len(vocabulary)),
            "t2d": torch.isin(torch.arange(self._teacher.spec.vocab_size), vocabulary),
        }


def _projections(**shapes: tuple[int, int]) -> nn.ModuleDict:
    return nn.ModuleDict(
        {f"{n}_proj": nn.Linear(*shape, bias=False) for n, shape in shapes.items()}
    )


def _rotate(x: Tensor, positions: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    angles = positions[:, None] / ROPE_THETA ** (torch.arange(half, device=x.device) / half)
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.polar(
        torch.ones_like(angles), angles
    )
    return torch.cat([turned.real, turned.imag], dim=-1)


def _layer_config(teacher: Teacher) -> dict[str, Any]:
    spec, attention = teacher.spec, teacher.attention
    return {
        "vocab_size": spec.vocab_size,
        "hidden_size": spec.hidden_size,
        "intermediate_size": teacher.mlp_size,
        "num_hidden_layers": 1,
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
        "hidden_act": "silu",
        "max_position_embeddings": spec.context_length,
        "rms_norm_eps": EPS,
        "rope_theta": ROPE_THETA,
    }
