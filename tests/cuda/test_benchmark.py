"""The GPU benchmark, from end to end, at a size whose figures mean nothing."""

import re
import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

SCRIPT = str(Path(__file__).parents[2] / "benchmarks" / "gpu.py")


def test_it_reports_all_three_targets(monkeypatch, capsys, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # on a busy machine, threads mostly wait for each other
    monkeypatch.setattr(sys, "argv", [SCRIPT, "--tiny", "--device", "cpu", "--quantize", "int8"])
    runpy.run_path(SCRIPT, run_name="__main__")
    report = capsys.readouterr().out
    assert report.count("(target ") == 3
    weights = 128 * (192 + 128 + 3 * 96 + 300)
    assert weights <= int(re.search(r"([\d,]+) bytes", report)[1].replace(",", "")) < 1.5 * weights


def test_it_does_not_fall_back_to_the_cpu(monkeypatch):
    monkeypatch.setattr(sys, "argv", [SCRIPT])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="no CUDA device"):
        runpy.run_path(SCRIPT, run_name="__main__")


def test_the_benchmark_of_adapters_reports_each_case(monkeypatch, capsys):
    script = str(Path(SCRIPT).with_name("lora.py"))
    monkeypatch.setattr(sys, "argv", [script, "--size=tiny", "--tokens-out=3", "--rounds=1"])
    runpy.run_path(script, run_name="__main__")
    assert capsys.readouterr().out.count(" tokens/s ") == 4
