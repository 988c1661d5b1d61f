"""Random quantized weights of any format."""

import torch

from nereid.ops.quantized import STEP_BLOCK, Quantized


def random_codes(format, outputs, inputs):
    """With every code, and with scales of both signs, some of them subnormal in float16."""
    codes = torch.randint(-format.bias, format.bias, (outputs, inputs), dtype=torch.int8)
    codes[0] = -format.bias
    top = max(map(abs, format.levels), default=format.bias)
    if format.is_float:
        codes, top = codes.masked_fill(codes & 127 == 127, 0).view(torch.float8_e4m3fn), 448
    groups, stored = inputs // (format.group or inputs), getattr(torch, format.scale_type)
    sizes = torch.stack([torch.logspace(0, -3, outputs) / top, torch.ones(outputs)], -1)[:, None]
    numbers, factors = (torch.randn(outputs, groups, 2) / 4 * sizes).to(stored).float(), None
    if format.steps:
        count, steps = STEP_BLOCK // format.group, torch.randint(-63, 64, numbers.shape)
        steps = (steps / 4).to(torch.float8_e4m3fn) if format.steps == "e4m3" else steps
        factors = (numbers[:, ::count] / 32).half().to(stored).float()
        numbers = factors.repeat_interleave(count, 1)[:, :groups] * steps.float()
        factors = factors[..., : 1 + format.has_offsets]
    scales, offsets = numbers.unbind(-1)
    if format.zero_points:
        offsets = -scales * torch.randint(2 * format.bias, scales.shape)
    order = torch.randperm(inputs, dtype=torch.int32) if format.reordered else None
    return Quantized(format, codes, scales, offsets if format.has_offsets else None, factors, order)
