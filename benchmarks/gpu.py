"""Times the engine on a GPU against memory bandwidth and transformers, with random weights."""

import argparse
import gc
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from statistics import median
from typing import Any, get_args

import torch
import transformers

from nereid.checkup.speed import SHAPES, RandomLlama, bandwidth, llama_config, seconds
from nereid.ops.quantize import Precision
from nereid.settings import Settings

Prompts = list[list[int]]


@dataclass(frozen=True)
class Workload:
    sizes: tuple[int, ...] = SHAPES["Llama-3-8B"]
    streams: int = 256
    tokens_in: int = 128
    tokens_out: int = 256
    probe_bytes: int = 4 << 30  # far more than any cache holds
    rounds: int = 3


TINY = Workload((128, 96, 1, 300), streams=3, tokens_in=8, tokens_out=6, probe_bytes=4096, rounds=1)


class Benchmark:
    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.workload, self.device, self.config = workload, device, llama_config(workload.sizes)

    def nereid(self, quantize: Precision | None) -> float:
        """Reports one stream, and gives the tokens a second of all the streams."""
        work = self.workload
        bytes_a_second = bandwidth(self.device, work.probe_bytes)
        print(f"Memory bandwidth: {bytes_a_second / 1e9:.0f} GB/s")
        settings = Settings.from_environment(
            model="random weights",
            device=str(self.device),
            speculation="off",
            weight_cache="off",
            max_batch_size=work.streams,
            kv_cache_tokens=work.streams * (work.tokens_in + work.tokens_out + 32),
            **{"quantize": quantize} if quantize else {},
        )
        model = RandomLlama(settings, self.config, self.device)
        precision = settings.quantize or "bfloat16"
        print(f"A token reads {model.weight_bytes:,} bytes of weights, in {precision}")
        one = model.one_stream(work.tokens_in, work.tokens_out, work.rounds)
        limit = bytes_a_second / model.bytes_for_a_token(work.tokens_in + work.tokens_out // 2)
        print(f"Nereid, one stream: {one:.0f} tokens/s")
        report("The limit that bandwidth sets", limit, one / limit, 0.85)
        return self._throughput(lambda prompts: len(model.arrivals(prompts, work.tokens_out)))

    @cached_property
    def model(self) -> Any:
        with self.device:
            make = transformers.AutoModelForCausalLM.from_config
            return make(self.config, dtype=torch.bfloat16).eval()

    def batched_generate(self) -> float:
        def generate(prompts: Prompts) -> int:
            ids = torch.tensor(prompts, device=self.device)
            made = self.model.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=self.workload.tokens_out
            )
            return int(made.numel() - ids.numel())

        return self._throughput(generate)

    def continuous_batching(self) -> tuple[float, str]:
        """transformers' tokens a second, and its choice of attention. Start-up is not timed."""
        config = transformers.ContinuousBatchingConfig()
        # Unless flash attention is installed, switching to it would download a kernel.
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

    def _throughput(self, generate: Callable[[Prompts], int]) -> float:
        """The median round, after one to warm up. `generate` counts the tokens that it made."""
        work, made = self.workload, list[int]()
        batches = [self._prompts(work.streams) for _ in range(1 + work.rounds)]
        times = [
            seconds(self.device, lambda: made.append(generate(batches.pop()))) for _ in batches[:]
        ]
        if set(made) != {work.streams * work.tokens_out}:
            raise SystemExit(f"rounds of {work.streams * work.tokens_out} tokens made {made}")
        return made[0] / median(times[1:])

    def _prompts(self, count: int) -> Prompts:
        """Random prompts, which are new each time so that no prefix cache helps."""
        return torch.randint(self.config.vocab_size, (count, self.workload.tokens_in)).tolist()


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
    benchmark = Benchmark(work, torch.device(arguments.device))
    many = benchmark.nereid(arguments.quantize)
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
