"""Size, speed and error of each precision on the CPU: `python benchmarks/precision.py [GGUF ...]`.

Errors are against the same model in float32, on pages of Python's own language reference.
"""

import argparse
import dataclasses
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

from nereid.devices import open_device
from nereid.engine.loading import LoadedModel
from nereid.engine.runners.base import Runner
from nereid.engine.runners.dynamic import DynamicRunner
from nereid.engine.sequence import Segment
from nereid.model.checkpoint import open_checkpoint
from nereid.ops.interface import PAGE_SIZE
from nereid.settings import Settings
from nereid.text.tokenizer import Tokenizer

PRECISIONS: dict[str, dict[str, Any]] = {
    "16 bits": {},
    "int8": {"quantize": "int8"},
    "int8, W8A8": {"quantize": "int8", "int8_activations": True},
    "int8, 8-bit KV": {"quantize": "int8", "kv_precision": "int8"},
    "int4": {"quantize": "int4"},
}
TOPICS = [
    "execmodel",
    "objects",
    "exceptions",
    "import",
    "compound",
    "calls",
    "assignment",
    "types",
]
TOKENS = 384  # of each topic
DECODED = 128
PAGES = list(range(TOKENS // PAGE_SIZE))


def load(model: str, dtype: str, **options: Any) -> tuple[Runner, int]:
    """A runner of the model, and the bytes that its weights take."""
    settings = Settings.from_environment(
        model=model, device="cpu", dtype=dtype, kv_cache_tokens=1024, weight_cache="off", **options
    )
    loaded = LoadedModel(open_device(settings), open_checkpoint(model))
    sizes = {tensor.data_ptr(): tensor.nbytes for tensor in weights_in(loaded.network)}
    return DynamicRunner(loaded.network, loaded.pool.pages), sum(sizes.values())


def weights_in(part: object) -> Iterator[Tensor]:
    if isinstance(part, Tensor):
        yield part
    elif isinstance(part, list | tuple):
        for each in part:
            yield from weights_in(each)
    elif dataclasses.is_dataclass(part):
        yield from weights_in([each for name, each in vars(part).items() if name != "rotary"])


def log_probs(runner: Runner, ids: list[int]) -> Tensor:
    """The log probabilities of the vocabulary at the place of each token but the first."""
    runner.submit([Segment(PAGES, 0, ids[:-1], len(ids) - 1)])
    return torch.from_numpy(runner.logits(range(len(ids) - 1))).log_softmax(-1)


def speed(runner: Runner, steps: list[Segment]) -> float:
    """The median, in tokens a second."""
    rates = []
    for segment in steps:
        started = time.perf_counter()
        runner.submit([segment])
        runner.logits(range(1))
        rates.append(len(segment.tokens) / (time.perf_counter() - started))
    return statistics.median(rates)


def report(name: str, runner: Runner, size: int, texts: list[tuple[list[int], Tensor]]) -> None:
    first = texts[0][0]
    prefill = speed(runner, [Segment(PAGES, 0, first, 1)] * 3)
    decode = speed(runner, [Segment(PAGES, n, [first[n]], 1) for n in range(32, 32 + DECODED)])
    rows = []
    for ids, truth in texts:
        own = truth if name == "float32" else log_probs(runner, ids)
        divergences = (truth - own).mul_(truth.exp()).sum(-1)
        surprises = -own[range(len(own)), ids[1:]]
        rows.append(torch.stack([divergences, own.argmax(-1) == truth.argmax(-1), surprises]))
    divergence, agreement, surprise = torch.cat(rows, 1).mean(1)
    print(
        f"| {name} | {size / 2**20:.0f} | {decode:.0f} | {prefill:.0f} | {divergence:.4f} "
        f"| {agreement:.1%} | {surprise.exp():.3f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="NEREID_* variables apply.")
    parser.add_argument("files", nargs="*", help="GGUF files of the same model")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    data = open_checkpoint(arguments.model).tokenizer
    if data is None:
        parser.error("the model has no tokenizer")
    tokenizer = Tokenizer(data)
    pages = [tokenizer.encode(" ".join(topics[name].split()[:TOKENS]))[:TOKENS] for name in TOPICS]
    runner, size = load(arguments.model, "float32")
    texts = [(ids, log_probs(runner, ids)) for ids in pages]
    print(f"{sum(len(truth) for _, truth in texts)} tokens; speeds in tokens/s\n")
    print("| precision | MiB | decode | prefill | KL | same top token | perplexity |")
    print("| --- |" + " ---: |" * 6)
    report("float32", runner, size, texts)
    del runner
    for name, options in PRECISIONS.items():
        report(name, *load(arguments.model, "bfloat16", **options), texts)
    for file in arguments.files:
        report(Path(file).name, *load(file, "bfloat16"), texts)
        unrounded = load(file, "bfloat16", int8_activations=False)
        report(f"{Path(file).name}, inputs unrounded", *unrounded, texts)


if __name__ == "__main__":
    main()
