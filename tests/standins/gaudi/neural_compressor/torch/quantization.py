"""Stands in for Neural Compressor: scales from the largest value seen, and real E4M3 rounding."""

import json
import os
from pathlib import Path

import torch
from torch import nn

LARGEST = 240  # on Gaudi 2


class FP8Config:
    def __init__(
        self, dump_stats_path="./hqt_output/measure", hp_dtype="bf16", mode="AUTO", **more
    ):
        self.dump_stats_path, self.hp_dtype = dump_stats_path, hp_dtype
        self.blocklist = more.get("blocklist", {"names": []})
        self.measure, self.quantize = mode == "MEASURE", mode == "QUANTIZE"

    @classmethod
    def from_json_file(cls, filename):
        return cls(**json.loads(Path(filename).read_text()))


class Measuring(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.linear, self.peak = linear, torch.zeros(())

    def forward(self, x):
        self.peak.copy_(torch.maximum(self.peak, x.abs().max()))
        return self.linear(x)


class Quantized(nn.Module):
    def __init__(self, linear, peak):
        super().__init__()
        self.bias, self.peak = linear.bias, torch.tensor(peak)
        self.weight = nn.Parameter(_rounded(linear.weight, linear.weight.abs().max()))

    def forward(self, x):
        return nn.functional.linear(_rounded(x, self.peak), self.weight, self.bias)


def prepare(model, quant_config, inplace=True, example_inputs=None):
    model.stats_file = _stats_file(quant_config)
    return _patch(model, quant_config, lambda name, linear: Measuring(linear))


def finalize_calibration(model):
    peaks = {name: m.peak.item() for name, m in model.named_modules() if isinstance(m, Measuring)}
    model.stats_file.write_text(json.dumps(peaks))


def convert(model, quant_config=None, inplace=True, **kwargs):
    peaks = json.loads(_stats_file(quant_config).read_text())
    return _patch(model, quant_config, lambda name, linear: Quantized(linear, peaks[name]))


def _patch(model, config, make):
    for name, module in list(model.named_modules()):
        is_blocked = any(blocked in name for blocked in config.blocklist["names"])
        if type(module).__name__ == "Linear" and not is_blocked:
            model.set_submodule(name, make(name, module))
    return model


def _stats_file(config):
    place = [os.environ[name] for name in ("LOCAL_RANK", "WORLD_SIZE") if name in os.environ]
    return Path("_".join([config.dump_stats_path, "hooks_maxabs", *place]) + ".json")


def _rounded(x, peak):
    scaled = (x * LARGEST / peak).clamp(-LARGEST, LARGEST)
    return (scaled.to(torch.float8_e4m3fn).to(x.dtype) * peak / LARGEST).to(x.dtype)
