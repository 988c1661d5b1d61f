"""A request as the engine runs it: checked, and with nothing left unset."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nereid.engine.biases import Biases
from nereid.engine.images.prompt import PromptImages
from nereid.engine.lora.adapter import LoraAdapter
from nereid.options import EmbeddingOptions, Options


class AttentionWindow(NamedTuple):
    """A sequence that outgrows `size` keeps its first tokens, and forgets half of the rest."""

    size: int
    sinks: int

    def excess(self, length: int) -> slice:
        """The tokens to forget. It comes to the same whether a text grows or arrives whole."""
        stride = (self.size - self.sinks) // 2
        return slice(self.sinks, self.sinks + max(0, -(-(length - self.size) // stride)) * stride)


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    options: Options
    seed: int
    max_tokens: int
    min_tokens: int
    eos_ids: frozenset[int]
    stop_ids: frozenset[int]
    stop_words: list[str]
    biases: Biases
    beam_width: int
    speculation: str
    supplied_draft: list[int]
    draft_logits: NDArray[np.float32] | None
    window: AttentionWindow | None
    received: float  # by time.monotonic
    embedding: EmbeddingOptions | None = None
    images: PromptImages | None = None
    lora: LoraAdapter | None = None
