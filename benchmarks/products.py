"""Times one core's products with GGUF's types and 8-bit inputs: `python benchmarks/products.py`.

It counts the thread's own time, so other programs disturb it little.
"""

import argparse
import itertools
import statistics
import time

import torch

from nereid.model.gguf.blocks import QUANTIZED
from nereid.ops.cpu import CpuOps

ROWS = (1, 2, 3, 4, 6, 8, 12, 16, 72)
INPUTS, OUTPUTS = 2048, 8192
MATRICES = 12  # taken in turn, so that each comes from memory and not from a cache


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=["Q4_K", "Q6_K"], help=", ".join(QUANTIZED))
    parser.add_argument("--kernels", default="auto")
    arguments = parser.parse_args()
    ops = CpuOps(torch.bfloat16, arguments.kernels, threads=1)
    ops.int8_activations = True
    print(f"{ops.description}: billions of multiplications a second")
    print("rows  ", *(f"{rows:5}" for rows in ROWS))
    for name in arguments.types:
        matrices = [
            ops.blank(OUTPUTS, INPUTS, QUANTIZED[name][0], 1, None) for _ in range(MATRICES)
        ]
        for matrix in matrices:
            matrix.data.view(torch.uint8).fill_(0x35)  # as a scale, an ordinary number
        turns, rates = itertools.cycle(matrices), []
        for rows in ROWS:
            x, seconds = torch.randn(rows, INPUTS), []
            for matrix in itertools.islice(turns, 2 * MATRICES):
                started = time.thread_time()
                ops.linear(x, matrix)
                seconds.append(time.thread_time() - started)
            rates.append(rows * INPUTS * OUTPUTS / statistics.median(seconds) / 1e9)
        print(f"{name:6}", *(f"{rate:5.0f}" for rate in rates))


if __name__ == "__main__":
    main()
