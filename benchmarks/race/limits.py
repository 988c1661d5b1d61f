"""The machine's own limits, and the most that they allow on a workload."""

import ctypes
import os
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from workloads import Workload

from nereid.model.spec import DecoderSpec

TRIES = 20
ROUNDS = 5_000_000


@dataclass(frozen=True)
class Limits:
    """What all cores together can read and multiply in a second, at the best of some tries."""

    streamed_bytes: dict[float, float]  # by a weight's bits, since caches hold part of a model
    products: dict[float, float]  # by bits, in whichever type is the fastest
    float_products: float

    @classmethod
    def measure(cls, spec: DecoderSpec, widths: list[float]) -> "Limits":
        with TemporaryDirectory() as folder:
            built, source = Path(folder, "limits.so"), Path(__file__).with_suffix(".c")
            flags = ["-O2", "-march=native", "-shared", "-fPIC"]
            subprocess.run(["cc", *flags, "-o", built, source], check=True)
            library = ctypes.CDLL(str(built))
        cores = len(os.sched_getaffinity(0))

        def streaming(bits: float) -> float:
            parts = np.ones((cores, int(weight_count(spec) * bits) // 64 // cores), np.int64)

            def read(core: int) -> float:
                for _ in range(8):
                    address = ctypes.c_void_p(parts[core].ctypes.data)
                    library.stream(address, ctypes.c_size_t(parts.shape[1]))
                return 8.0 * parts.nbytes / cores

            return _best_rate(read, cores)

        def multiplying(name: str) -> float:
            multiply = library[name]
            multiply.restype = ctypes.c_double
            return _best_rate(lambda core: multiply(ctypes.c_long(ROUNDS)), cores)

        products = {bits: multiplying(_product_for(bits)) for bits in widths}
        streamed = {bits: streaming(bits) for bits in widths}
        return cls(streamed, products, multiplying("multiply_floats"))

    def rate(self, spec: DecoderSpec, workload: Workload, bits: float) -> float:
        """Tokens a second, if only the slower of reading and multiplying took time."""
        shapes = workload.shapes()
        new = sum(made for _, made in shapes)
        ends = [workload.shared + own + made - 1 for own, made in shapes]
        rows = workload.shared + sum(end - workload.shared for end in ends)
        pairs = (sum(end**2 for end in ends) - (len(ends) - 1) * workload.shared**2) / 2
        in_matrices = rows * spec.products + new * spec.hidden_size * spec.vocab_size
        in_attention = pairs * spec.products / spec.attention_cost_position
        multiplying = in_matrices / self.products[bits] + in_attention / self.float_products
        cached = sum(made * (own + made / 2) for own, made in shapes) * spec.cache.token_values
        read = new / workload.streams * weight_count(spec) * bits / 8 + 2 * cached
        return workload.counted() / max(multiplying, read / self.streamed_bytes[bits])


def weight_count(spec: DecoderSpec) -> int:
    return spec.products + spec.hidden_size * spec.vocab_size


def _product_for(bits: float) -> str:
    return "multiply_" + ("16_bits" if bits > 12 else "bytes" if bits > 7 else "narrow_codes")


def _best_rate(work: Callable[[int], float], cores: int) -> float:
    rates = []
    with ThreadPoolExecutor(cores) as pool:
        for _ in range(TRIES):
            started = time.perf_counter()
            rates.append(sum(pool.map(work, range(cores))) / (time.perf_counter() - started))
    return max(rates)
