"""`nereid check`, and a server with a kernel that is broken on purpose."""

import re

import pytest

from nereid.checkup import speed
from nereid.checkup.report import Checkup
from nereid.devices import nvidia_driver
from nereid.settings import Settings
from nereid_client import Client
from support.commands import nereid
from support.models import greedy, random_ids
from support.server import ROOT, serving

# In the best instruction set, products of one row come out reversed. The engine's process runs no
# sitecustomize, so this is found as the package, and then puts the real one in its place.
BREAKAGE = f"""
import sys
del sys.modules["nereid"]
sys.path.insert(0, {str(ROOT / "backend_src")!r})
import nereid
del sys.path[0]

if "check" in sys.orig_argv:  # to save time
    from nereid.checkup import speed
    speed.SHAPES = dict.fromkeys(speed.SHAPES, (256, 256, 1, 300))
    speed.bandwidth = lambda *arguments: 1e10
if any("engine_process" in word or word == "check" for word in sys.orig_argv):
    from nereid.ops import cpu
    sound, best = cpu.CpuOps.linear, cpu.instruction_sets()[0]

    def linear(ops, x, *rest, **named):
        result = sound(ops, x, *rest, **named)
        return result.flip(1) if len(x) == 1 and ops.instruction_set == best else result

    cpu.CpuOps.linear = linear
"""


@pytest.fixture
def broken(tmp_path):
    (tmp_path / "nereid.py").write_text(BREAKAGE)
    return {"PYTHONPATH": str(tmp_path)}


def test_a_broken_kernel_is_caught_and_the_server_answers_correctly(tiny, tmp_path, broken):
    prompt = random_ids(30)
    with serving(tmp_path, tiny[0], **broken) as server, Client(server.url) as client:
        reply = client.generate(prompt, max_tokens=12, ignore_eos=True)
        assert reply.token_ids == greedy(tiny[1], prompt, 12, eos_token_id=None)
        server.wait_until_idle()
        assert server.metric("kernels_replaced") == 1
        assert re.search(r"linear \(.*\) failed its check: it is wrong by", server.log)


@pytest.mark.long
def test_check_writes_a_report_and_needs_no_network(tiny, tmp_path):
    file = tmp_path / "report.txt"
    flags = "--output", file, "--model", tiny[0]
    status, out, error = nereid("check", *flags, seconds=280, HF_HUB_OFFLINE="1")
    report = file.read_text()
    assert status == 0, report
    # Only progress bars, which begin each line with a return.
    assert not re.sub(r"\r[^\r\n]*", "", error).strip()
    assert {*out.splitlines()[:-1]} < {*report.splitlines()}
    counts = re.findall(r"(\d+) of (\d+) comparisons agree", out)
    assert len(counts) == 5
    assert all(int(agreeing) == int(made) > 5 for agreeing, made in counts)
    assert re.search(r"one stream: \d+ tokens/s, (\d+% of what bandwidth|faster than)", out)
    assert all(
        f"\n{fact}: " in out for fact in ("shared memory", "torch", "ops", "memory bandwidth")
    )
    assert report.count("replies (against the CPU): error") == 3
    assert all(f"  {op} (" in report for op in ("recur", "experts", "per_head"))


@pytest.mark.long
def test_check_fails_on_a_broken_kernel(tmp_path, broken):
    status, out, _ = nereid("check", "--output", tmp_path / "report.txt", **broken)
    assert status == 1
    assert re.search(r"linear \(.*\): FAILED, it is wrong by", out)


def test_check_says_at_once_that_it_cannot_write(tmp_path):
    status, _, error = nereid("check", "--output", tmp_path / "no" / "report.txt")
    assert status == 1
    assert "cannot write" in error


@pytest.mark.long
@pytest.mark.parametrize("device", ["auto", "cuda", "cpu"])
def test_check_fails_and_says_why_if_the_gpu_cannot_be_used(monkeypatch, tmp_path, device):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(nvidia_driver, "CARDS", tmp_path)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    for slow in "_family", "_speed":
        monkeypatch.setattr(Checkup, slow, lambda *arguments: None)
    lines = []
    (report := Checkup(lambda line: None, lines.append)).run(Settings(device=device), False)
    assert lines[0].startswith("system: ")
    assert report.has_passed == (device == "cpu")
    assert any("FAILED" in line and "CUDA" in line for line in lines) != report.has_passed


def test_a_stream_is_never_said_to_pass_the_limit():
    assert speed.share(17e9, 20e9) == "85% of what bandwidth allows"
    assert "%" not in speed.share(21e9, 20e9)
