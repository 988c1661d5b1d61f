"""Compares an accelerator's ops with the reference in float32 on the CPU."""

from dataclasses import replace

import torch
from torch.testing import assert_close

from nereid.ops.reference import ReferenceOps

REFERENCE = ReferenceOps(torch.device("cpu"), torch.float32)
TOLERANCES = {torch.float32: 3e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def values(*shape):
    """Exact in every dtype, so that rounding the inputs is not mistaken for an error."""
    return exact(torch.randn(shape))


def exact(x):
    return x.bfloat16().half().float()


def placed(ops, layer):
    """The layer, with its tensors on the ops' device."""
    tensors = {name: value for name, value in vars(layer).items() if torch.is_tensor(value)}
    return replace(layer, **{name: ops.constant(tensors[name], exact=True) for name in tensors})


def check(ops, actual, expected, least=0):
    assert actual.dtype == ops.dtype
    tolerance = max(least, TOLERANCES[ops.dtype])
    assert_close(actual.float().cpu(), expected, atol=tolerance, rtol=tolerance, equal_nan=True)
