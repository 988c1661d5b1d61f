"""Times the engine on a GPU against memory bandwidth and transformers, with random weights."""

import argparse
import gc
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any, get_args

import torch
import transformers

from nereid.engine.core import Engine
from nereid.engine.startup import start_engine
from nereid.model.checkpoint import Checkpoint
from nereid.model.decoder import Decoder, build_decoder
from nereid.model.families.llama import llama
from nereid.model.weights.source import Stored, Weights
from nereid.ops.interface import Matrix
from nereid.ops.quantize import Precision
from nereid.options import Options
from nereid.settings import Settings

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size")
Prompts = list[list[int]]


@dataclass(frozen=True)
class Workload:
    sizes: tuple[int, ...] = (4096, 14336, 32, 128256)  # Llama-3-8B's
    streams: int = 256
    tokens_in: int = 128
    tokens_out: int = 256
    probe_bytes: int = 4 << 30  # far more than any cache holds
    rounds: int = 3


TINY = Workload((128, 96, 1, 300), streams=3, tokens_in=8, tokens_out=6, probe_bytes=4096, rounds=1)


class Benchmark:
    def __init__(
        self, workload: Workload, device: torch.device, quantize: Precision | None
    ) -> None:
        self.workload, self.device, self.weight_bytes = workload, device, 0
        self.settings = Settings.from_environment(
            model="random weights",
            device=str(device),
            speculation="off",
            weight_cache="off",
            max_batch_size=workload.streams,
            kv_cache_tokens=workload.streams * (workload.tokens_in + workload.tokens_out + 32),
            **{"quantize": quantize} if quantize else {},
        )
        config = transformers.LlamaConfig(
            **dict(zip(SIZES, workload.sizes, strict=True)),
            num_attention_heads=32,
            num_key_value_heads=8,
            max_position_embeddings=8192,
            eos_token_id=None,  # so every stream runs to its length
        )
        with device:
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        self.model, self.spec = model.eval(), llama(config)

    def bandwidth(self) -> float:
        """Bytes a second: the better of copying, which counts both ways, and of only reading."""
        source = torch.rand(self.workload.probe_bytes // 4, device=self.device)
        copy = partial(torch.empty_like(source).copy_, source)
        seconds = [min(self._time(copy) / 2, self._time(source.sum)) for _ in range(20)]
        return source.nbytes / min(seconds)

    def bytes_for_a_token(self) -> int:
        """The matrices as the engine held them, and the cache at its mean length."""
        context = self.workload.tokens_in + self.workload.tokens_out // 2
        value_bytes = 1 if self.settings.kv_precision == "int8" else 2
        return self.weight_bytes + value_bytes * context * self.spec.cache.token_values

    def nereid(self) -> tuple[float, float]:
        """Tokens a second: of one stream after its first token, and of all the streams."""
        work, tensors = self.workload, self.model.state_dict()
        stored = [Stored(Path(), key, tuple(each.shape), each) for key, each in tensors.items()]
        weights = Weights(stored, self.spec.names.prefix)
        checkpoint = Checkpoint(
            Path(), self.spec, torch.bfloat16, weights, None, {}, frozenset(), build=self._build
        )
        engine = start_engine(self.settings, checkpoint)
        single = [self._arrivals(engine, self._prompts(1)) for _ in range(1 + work.rounds)]
        one = median((len(times) - 1) / (times[-1] - times[0]) for times in single[1:])
        return one, self._throughput(lambda prompts: len(self._arrivals(engine, prompts)))

    def batched_generate(self) -> float:
        def generate(prompts: Prompts) -> int:
            ids = torch.tensor(prompts, device=self.device)
            made = self.model.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=self.workload.tokens_out
            )
            return int(made.numel() - ids.numel())

        return self._throughput(generate)

    def continuous_batching(self) -> tuple[float, str]:
        """With the attention that it chose. Its start-up is not timed, as the engine's is not."""
        config = transformers.ContinuousBatchingConfig()
        # Otherwise it may download a kernel.
        config.auto_switch_to_flash = any(map(find_spec, ["flash_attn", "flash_attn_interface"]))
        if self.device.type == "cpu":  # or it takes most of the host's memory
            config.num_blocks, config.max_batch_tokens = 16, 64

        def generate(prompts: Prompts) -> int:
            waiting = len(manager.add_requests(prompts, max_new_tokens=self.workload.tokens_out))
            made = 0
            while waiting and manager.is_running():
                if (result := manager.get_result(timeout=1)) and result.is_finished():
                    waiting, made = waiting - 1, made + len(result.generated_tokens)
            return made

        start = self.model.continuous_batching_context_manager
        with start(continuous_batching_config=config) as manager:
            return self._throughput(generate), self.model.config._attn_implementation

    def _build(self, *arguments: Any) -> Decoder:
        """Also weighs what a token reads, which leaves out the embedding."""
        decoder = build_decoder(*arguments)
        matrices = [decoder.head]
        for layer in decoder.layers:
            parts = (part for block in layer.blocks for part in vars(block.sublayer).values())
            matrices += [part for part in parts if isinstance(part, Matrix)]
        held = [each for matrix in matrices for each in (matrix.data, matrix.scales)]
        self.weight_bytes = sum(each.nbytes for each in held if each is not None)
        return decoder

    def _arrivals(self, engine: Engine, prompts: Prompts) -> list[float]:
        """When each token came."""
        options = Options(max_tokens=self.workload.tokens_out, temperature=0)
        for index, prompt in enumerate(prompts):
            engine.submit(str(index), prompt, options)
        times = []
        while engine.busy:
            count = sum(len(output.ids) for output in engine.step())
            times += [time.perf_counter()] * count
        if len(times) != len(prompts) * self.workload.tokens_out:
            raise SystemExit("the engine failed a request")
        return times

    def _throughput(self, generate: Callable[[Prompts], int]) -> float:
        """The median round, after one to warm up. `generate` counts the tokens that it made."""
        work, made = self.workload, list[int]()
        batches = [self._prompts(work.streams) for _ in range(1 + work.rounds)]
        seconds = [self._time(lambda: made.append(generate(batches.pop()))) for _ in batches[:]]
        if set(made) != {work.streams * work.tokens_out}:
            raise SystemExit(f"rounds of {work.streams * work.tokens_out} tokens made {made}")
        return made[0] / median(seconds[1:])

    def _prompts(self, count: int) -> Prompts:
        """New each time, so that no prefix cache helps."""
        return torch.randint(self.spec.vocab_size, (count, self.workload.tokens_in)).tolist()

    def _time(self, work: Callable[[], object]) -> float:
        synchronize = torch.get_device_module(self.device).synchronize
        synchronize()
        started = time.perf_counter()
        work()
        synchronize()
        return time.perf_counter() - started


def report(name: str, rate: float, ratio: float, target: float) -> None:
    verdict = "met" if ratio >= target else "MISSED"
    print(f"{name}: {rate:.0f} tokens/s. Nereid: {ratio:.2f}x (target {target}x, {verdict})")


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="NEREID_* variables apply.")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="a toy model, to check this script")
    parser.add_argument(
        "--quantize", choices=get_args(Precision), help="Nereid's weights; transformers' stay bf16"
    )
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} sees no CUDA device")
    name = torch.cuda.get_device_name() if arguments.device == "cuda" else "CPU"
    print(f"{name}, torch {torch.__version__}, transformers {transformers.__version__}")
    torch.manual_seed(0)
    work = TINY if arguments.tiny else Workload()
    benchmark = Benchmark(work, torch.device(arguments.device), arguments.quantize)

    bandwidth = benchmark.bandwidth()
    print(f"Memory bandwidth: {bandwidth / 1e9:.0f} GB/s")
    one, many = benchmark.nereid()
    limit = bandwidth / benchmark.bytes_for_a_token()
    precision = benchmark.settings.quantize or "bfloat16"
    print(f"A token reads {benchmark.weight_bytes:,} bytes of weights, in {precision}")
    print(f"Nereid, one stream: {one:.0f} tokens/s")
    report("The limit that bandwidth sets", limit, one / limit, 0.8)
    shape = f"{work.streams} streams of {work.tokens_in} in and {work.tokens_out} out"
    print(f"Nereid, {shape}: {many:.0f} tokens/s")
    release_memory()
    batched = benchmark.batched_generate()
    report("transformers' batched generate", batched, many / batched, 3)
    release_memory()
    continuous, attention = benchmark.continuous_batching()
    report(f"transformers' continuous batching ({attention})", continuous, many / continuous, 1.5)


if __name__ == "__main__":
    main()
