"""What the trainable drafters have in common."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nereid.model.layers.attention import AttentionSpec
from nereid.model.layers.latent_attention import LatentAttentionSpec
from nereid.model.layers.mlp import MlpSpec
from nereid.model.spec import DecoderSpec

USUAL_HEAD_DIM = 64


@dataclass(frozen=True)
class Teacher:
    """What a student needs of the model that it will draft for."""

    spec: DecoderSpec
    embedding: Tensor
    head: Tensor
    taps: tuple[int, ...]
    # Training looks only at the tokens that the text has, which makes it several times faster.
    vocabulary: Tensor
    sizes: Tensor  # the typical size of each value in the states and the taps

    @property
    def attention(self) -> AttentionSpec:
        """The heads of a drafter's layer: the model's own, where it has plain attention."""
        heads = max(1, self.spec.hidden_size // USUAL_HEAD_DIM)
        usual = AttentionSpec(heads, heads, USUAL_HEAD_DIM, USUAL_HEAD_DIM**-0.5)
        for latent in self.spec.find(LatentAttentionSpec)[:1]:
            head_dim = latent.key_dim + latent.rope_dim
            usual = AttentionSpec(latent.heads, 1, head_dim, head_dim**-0.5)
        return next(iter(self.spec.find(AttentionSpec)), usual)

    @property
    def mlp_size(self) -> int:
        return next((mlp.size for mlp in self.spec.find(MlpSpec)), 3 * self.spec.hidden_size)

    @property
    def short_head(self) -> Tensor:
        return self.head[self.vocabulary]

    @property
    def state_sizes(self) -> Tensor:
        return self.sizes[: self.spec.hidden_size]

    @property
    def embedding_sizes(self) -> Tensor:
        return self.embedding[self.vocabulary].square().mean().sqrt().expand(self.spec.hidden_size)


@dataclass(frozen=True)
class TrainingBatch:
    """Texts padded to one length. `tokens` are shifted: each is the one chosen from its state."""

    tokens: Tensor  # [texts, length]
    states: Tensor  # [texts, length, hidden]
    taps: Tensor
    starts: Tensor  # [texts, length], true where a draft could start


@dataclass(frozen=True)
class Prediction:
    """For each start, at one depth: logits over the short vocabulary, and perhaps the state."""

    logits: Tensor
    state: Tensor | None = None


class Student(nn.Module):
    depth = 3

    def guesses(self, batch: TrainingBatch) -> Iterator[Prediction]:
        """Predicts each depth in turn. The d-th is for the state d + 1 places after each start."""
        raise NotImplementedError

    def config(self) -> dict[str, Any]:
        raise NotImplementedError

    def extra_tensors(self) -> dict[str, Tensor]:
        return {}

    def tensors(self) -> dict[str, Tensor]:
        """The tensors to save. Modules are named as the published formats name them."""
        tensors = dict(self.state_dict())
        for name, module in self.named_modules():
            if isinstance(module, RescaledLinear):
                tensors[f"{name}.weight"] = module.folded_weight().detach()
        return tensors | self.extra_tensors()


class RescaledLinear(nn.Linear):
    """Learns as if its inputs were all of size 1. A model's differ by orders of magnitude."""

    sizes: Tensor

    def __init__(self, sizes: Tensor, outputs: int, bias: bool = True) -> None:
        super().__init__(len(sizes), outputs, bias)
        self.register_buffer("sizes", sizes.clamp(min=1e-3), persistent=False)

    def folded_weight(self) -> Tensor:
        return self.weight / self.sizes

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.folded_weight(), self.bias)


def ahead(values: Tensor, places: int) -> Tensor:
    """What lies `places` later in each text. Past the end it wraps, which the loss ignores."""
    return torch.roll(values, -places, dims=1)
