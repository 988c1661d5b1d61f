"""`make bench` and `make host`, from end to end, at a size whose figures mean nothing."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from nereid.model.checkpoint import open_checkpoint
from support.models import save_tiny

pytestmark = pytest.mark.long

RACE = Path(__file__).parents[2] / "benchmarks" / "race"


def test_it_gives_a_table_and_a_plot(tmp_path):
    save_tiny(tmp_path, max_position_embeddings=1024)
    flags = [
        "--model",
        tmp_path,
        "--own",
        "16 bits",
        "--only",
        "single",
        "--rounds",
        "1",
        "--short",
    ]
    command = [sys.executable, RACE, *flags, "--overheads", "--plot", tmp_path / "race.png"]
    report = subprocess.run(command, capture_output=True, text=True, timeout=580)
    assert report.returncode == 0, report.stderr
    assert "| 16 bits | gRPC | in process | limit, 16 bits |" in report.stdout
    *rates, limit = map(int, re.search(r"\| single \| (.*) \|", report.stdout)[1].split("|"))
    assert 0 < min(rates) <= max(rates) < limit
    assert "µs of CPU time a token | engine |" in report.stdout
    assert (tmp_path / "race.png").read_bytes().startswith(b"\x89PNG")


def test_the_stand_in_device_is_served_both_ways():
    command = [sys.executable, RACE.with_name("host.py"), "--streams=4", "--seconds=2"]
    report = subprocess.run(command, capture_output=True, text=True, timeout=580)
    assert report.returncode == 0, report.stderr
    rates = re.search(r"\| tokens a second \| (.*) \|", report.stdout)[1].split("|")
    # The device allows 500, and some tokens were on their way when the clock started.
    assert all(0 < int(rate.replace(",", "")) < 900 for rate in rates)


def test_a_limit_is_set_by_the_slower_of_reading_and_multiplying(tiny, monkeypatch):
    monkeypatch.syspath_prepend(RACE)
    limits = importlib.import_module("limits")
    folder, model = tiny
    spec, workload = open_checkpoint(str(folder)).spec, limits.Workload(1, 1, (1, 1), (1, 1))
    matrices = [p for name, p in model.named_parameters() if p.dim() == 2 and "embed" not in name]
    weights = sum(matrix.numel() for matrix in matrices)
    slow_memory = limits.Limits({16: 1000}, {16: 1e12}, 1e12)
    assert slow_memory.rate(spec, workload, 16) == pytest.approx(1000 / (2 * weights), rel=0.02)
    slow_products = limits.Limits({16: 1e12}, {16: 1000}, 1e12)
    assert slow_products.rate(spec, workload, 16) == pytest.approx(1000 / weights)
