"""Microseconds that a GPU takes to choose a batch's tokens from its logits.

`device` is the GPU's time, uploads included, and for all but greedy rows also the copy of the
bfloat16 logits to float32. `host` is the time that Python takes to queue that work.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nereid.devices import open_device
from nereid.engine.runners.device_sampler import DeviceSampler
from nereid.engine.search.draws import Draw, Edits
from nereid.ops.cutoffs import GREEDY, Cutoffs
from nereid.settings import Settings

SEEN_TOKENS = 500
ROUNDS = 5


def cases(vocab_size: int) -> dict[str, tuple[Cutoffs, Edits | None]]:
    random = np.random.default_rng(0)
    seen = np.ones((SEEN_TOKENS, 2), np.float32)
    seen[:, 0] = random.permutation(vocab_size)[:SEEN_TOKENS]
    penalties = Edits(seen=seen, penalties=(1.05, 0.1, 0.1))
    mask = Edits(allowed=random.integers(2**31, size=-(-vocab_size // 32), dtype=np.int32))
    return {
        "greedy, penalties": (GREEDY, penalties),
        "greedy, grammar": (GREEDY, mask),
        "temperature": (Cutoffs(0.7), None),
        "top-k 50": (Cutoffs(0.7, 50), None),
        "top-p 0.9": (Cutoffs(0.7, 0, 0.9), None),
        "top-k 20, top-p 0.8, penalties": (Cutoffs(0.7, 20, 0.8), penalties),
        "typical 0.9": (Cutoffs(0.7, typical_p=0.9), None),
    }


def make_logits(rows: int, vocab_size: int, device: torch.device) -> dict[str, Tensor]:
    """Logits that are peaked as a trained model's are, and flat as random weights give them."""
    peaked = -1.2 * torch.rand(rows, vocab_size, device=device).mul_(vocab_size).log1p_()
    flat = torch.randn(rows, vocab_size, device=device)
    return {"peaked": peaked.add_(16).bfloat16(), "flat": flat.bfloat16()}


def microseconds(work: Callable[[], object], blocker: Tensor) -> tuple[float, float]:
    """The median time of `work` on the device, and the median time to queue it on the host."""
    on_device, on_host = [], []
    cuda: Any = torch.cuda
    for _ in range(ROUNDS):
        start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
        blocker @ blocker  # keeps the GPU busy until the work is queued, as a forward pass does
        start.record()
        began = time.perf_counter()
        work()
        on_host.append(1e6 * (time.perf_counter() - began))
        end.record()
        end.synchronize()
        on_device.append(1e3 * start.elapsed_time(end))
    return median(on_device), median(on_host)


def choose(copy: Callable[[], object], device_sampler: DeviceSampler, draws: list[Draw]) -> None:
    copy()
    device_sampler.choose(draws)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocabulary", type=int, default=128256)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 256, 1024])
    flags = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("there is no CUDA device")
    device = open_device(Settings(device="cuda"))
    ops = device.ops(torch.bfloat16)
    blocker = torch.randn(12288, 12288, dtype=torch.bfloat16, device=device.torch)
    print(f"{torch.cuda.get_device_name()}, {flags.vocabulary} tokens, {ops.description}")
    print(f"{'rows':>5} {'logits':7}{'case':32}{'device':>8}{'host':>8}")
    for rows in flags.rows:
        scores = torch.zeros(rows + 1, flags.vocabulary, device=device.torch)
        chosen = torch.zeros(rows, dtype=torch.int32, device=device.torch)
        device_sampler = DeviceSampler(device, ops, scores, chosen)
        for kind, logits in make_logits(rows, flags.vocabulary, device.torch).items():
            copy = device.record(partial(scores[:rows].copy_, logits), ops)
            best = device.record(partial(ops.sampling.choose_best, logits, chosen), ops)
            works = {"greedy": best, "the copy alone": copy}
            for name, (cutoffs, edits) in cases(flags.vocabulary).items():
                draws = [Draw(row, cutoffs, (row + 0.5) / rows, edits) for row in range(rows)]
                works[name] = partial(choose, copy, device_sampler, draws)
            for name, work in works.items():
                on_device, on_host = microseconds(work, blocker)
                print(f"{rows:5} {kind:7}{name:32}{on_device:8.0f}{on_host:8.0f}")


if __name__ == "__main__":
    main()
