"""These tests need a GPU, or TRITON_INTERPRET=1, with which tests/cuda runs them on the CPU."""

import os
from dataclasses import replace

import pytest
import torch

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture(autouse=True)
def device():
    if not (IS_INTERPRETED or torch.cuda.is_available()):
        pytest.skip("there is no CUDA device")
    torch.manual_seed(0)
    with torch.no_grad():
        yield torch.device("cpu" if IS_INTERPRETED else "cuda")


# The interpreter's bfloat16 products are wrong.
@pytest.fixture(params=["float32", "float16", *["bfloat16"] * (not IS_INTERPRETED)])
def ops(request, device):
    from nereid.ops.cuda import CudaOps

    return CudaOps(device, getattr(torch, request.param))


@pytest.fixture
def fp8_ops(ops, monkeypatch):
    """The interpreter rounds to fp8 wrongly, so torch converts for it."""
    if IS_INTERPRETED:
        from triton.runtime import interpreter

        def convert(bits, source, target, rounding):
            if source.is_fp8():
                return torch.tensor(bits).view(torch.float8_e4m3fn).half().numpy()
            return torch.tensor(bits).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

        monkeypatch.setattr(interpreter, "_convert_float", convert)
        ops.multiplies_fp8 = True
    if not ops.multiplies_fp8:
        pytest.skip("it needs sm_89, and 16-bit activations")
    return ops


@pytest.fixture(autouse=True)
def _quicker_interpreter(monkeypatch):
    """It computes overflow checks that it never asserts, and patches the language at every call."""
    if not IS_INTERPRETED:
        return
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    unchecked = replace(interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter_builder, "options", unchecked)

    run, call, patched = InterpretedFunction.run, InterpretedFunction.__call__, set()

    def launch(kernel, *arguments, **options):
        patched.clear()
        return run(kernel, *arguments, **options)

    def nested(function, *arguments, **options):
        if function.fn.__module__ in patched:
            return function.rewrite()(*arguments, **options)
        patched.add(function.fn.__module__)
        return call(function, *arguments, **options)

    monkeypatch.setattr(InterpretedFunction, "run", launch)
    monkeypatch.setattr(InterpretedFunction, "__call__", nested)
