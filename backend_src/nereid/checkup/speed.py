"""How fast one stream decodes, against the limit that the memory's bandwidth sets."""

import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from torch import Tensor

from nereid.engine.startup import start_engine
from nereid.model.checkpoint import Checkpoint
from nereid.model.decoder import Decoder, build_decoder
from nereid.model.families.llama import llama
from nereid.model.weights.stored import StoredTensor, Weights
from nereid.ops.interface import Matrix
from nereid.options import Options
from nereid.settings import Settings

SIZE_NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size")
SHAPES = {
    "Llama-3-8B": (4096, 14336, 32, 128256),
    "Llama-3.2-1B": (2048, 8192, 16, 128256),
    "four layers of Llama-3.2-1B": (2048, 8192, 4, 32000),
}


def llama_config(sizes: tuple[int, ...]) -> Any:
    return transformers.LlamaConfig(
        **dict(zip(SIZE_NAMES, sizes, strict=True)),
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        eos_token_id=None,  # so every stream runs to its length
    )


def tensor_shapes(config: Any) -> dict[str, torch.Size]:
    with torch.device("meta"):
        tensors = transformers.LlamaForCausalLM(config).state_dict()
    return {name: tensor.shape for name, tensor in tensors.items()}


class RandomLlama:
    """An engine on random bfloat16 weights, which are made on the device."""

    def __init__(self, settings: Settings, config: Any, device: torch.device) -> None:
        self._spec, self._settings = llama(config), settings
        self.weight_bytes = 0  # what one token reads, which leaves out the embedding
        weights = Weights(_random_tensors(config, device), self._spec.names.prefix)
        checkpoint = Checkpoint(
            Path(), self._spec, torch.bfloat16, weights, None, {}, frozenset(), build=self._build
        )
        self.engine = start_engine(settings, checkpoint)

    def bytes_for_a_token(self, context: int) -> int:
        value_bytes = 1 if self._settings.kv_precision == "int8" else 2
        return self.weight_bytes + value_bytes * context * self._spec.cache.token_values

    def one_stream(self, tokens_in: int, tokens_out: int, rounds: int) -> float:
        """Tokens a second after the first, in the median round after one to warm up."""
        runs = [self.arrivals(self.prompts(1, tokens_in), tokens_out) for _ in range(1 + rounds)]
        return median((len(times) - 1) / (times[-1] - times[0]) for times in runs[1:])

    def prompts(self, count: int, length: int) -> list[list[int]]:
        """Gives new prompts each time, so that the prefix cache does not help."""
        return torch.randint(self._spec.vocab_size, (count, length)).tolist()

    def arrivals(
        self, prompts: list[list[int]], tokens_out: int, lora_names: Sequence[str] = ()
    ) -> list[float]:
        """Gives the time at which each token came. The prompts take the adapters in turn."""
        names = cycle(lora_names or [""])
        for index, prompt in enumerate(prompts):
            options = Options(max_tokens=tokens_out, temperature=0, lora_name=next(names))
            self.engine.submit(str(index), prompt, options)
        times = []
        while self.engine.busy:
            count = sum(len(output.ids) for output in self.engine.step())
            times += [time.perf_counter()] * count
        if len(times) != len(prompts) * tokens_out:
            raise RuntimeError("the engine failed a request")
        return times

    def _build(self, *arguments: Any) -> Decoder:
        decoder = build_decoder(*arguments)
        matrices = [decoder.head]
        for layer in decoder.layers:
            parts = (part for block in layer.blocks for part in vars(block.sublayer).values())
            matrices += [part for part in parts if isinstance(part, Matrix)]
        held = [each for matrix in matrices for each in (matrix.data, matrix.scales)]
        self.weight_bytes = sum(each.nbytes for each in held if each is not None)
        return decoder


def bandwidth(device: torch.device, probe_bytes: int) -> float:
    """Bytes a second: the better of copying, which counts both ways, and of only reading."""
    source = torch.rand(probe_bytes // 4, device=device)
    copy = partial(torch.empty_like(source).copy_, source)
    rounds = (min(seconds(device, copy) / 2, seconds(device, source.sum)) for _ in range(10))
    return source.nbytes / min(rounds)


def share(bytes_a_second: float, probed: float) -> str:
    """Says in words how a stream's speed compares with the probed bandwidth."""
    if bytes_a_second > probed:
        return "faster than the bandwidth's probe, which something slowed; is the machine busy?"
    return f"{bytes_a_second / probed:.0%} of what bandwidth allows"


def seconds(device: torch.device, work: Callable[[], object]) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    started = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - started


def _random_tensors(config: Any, device: torch.device) -> list[StoredTensor]:
    """Tensors of one shape share their values, until the engine copies each to its own place."""

    @cache
    def values(shape: torch.Size) -> Tensor:
        blank = torch.empty(shape, dtype=torch.bfloat16, device=device)
        return blank.fill_(1) if len(shape) == 1 else blank.normal_(0, config.initializer_range)

    shapes = tensor_shapes(config).items()
    return [StoredTensor(Path(), name, tuple(shape), values(shape)) for name, shape in shapes]
