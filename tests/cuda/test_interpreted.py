"""Runs tests/gpu under Triton's interpreter.

In other processes, because Triton reads TRITON_INTERPRET once, as it is imported.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytestmark = pytest.mark.long

pytest.importorskip("triton")

GPU_TESTS = Path(__file__).parents[1] / "gpu"
# What tests only indices and masks is not repeated in float16.
INDICES = "routing or any_number or long_context or more_spans or shapes1 or shapes3 or shapes5"
# Each part runs as two halves of like length, at once.
HALVES = {
    "kernels": [
        "not test_engine.py and float32",
        f"not test_engine.py and not float32 and not ({INDICES})",
    ],
    "engine": ["test_engine.py and draft", "test_engine.py and not draft"],
}


def interpret(selection):
    command = [sys.executable, "-m", "pytest", "-q", "--confcutdir", GPU_TESTS, GPU_TESTS]
    variables = os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    return subprocess.run(
        [*command, "-k", selection], env=variables, capture_output=True, text=True, timeout=580
    )


@pytest.mark.parametrize("part", HALVES)
def test_the_gpu_tests_pass_in_the_interpreter(part):
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(interpret, HALVES[part]))
    for result in results:
        assert result.returncode == 0, result.stdout + result.stderr
        assert " passed" in result.stdout, result.stdout
