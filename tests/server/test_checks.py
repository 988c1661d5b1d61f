"""`nereid check`, and a server with a kernel that is broken on purpose."""

import re

import pytest

from nereid_client import Client
from support.commands import nereid
from support.models import greedy, random_ids
from support.server import serving

# In the best instruction set, products of one row come out reversed.
BREAKAGE = """
import sys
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
    (tmp_path / "sitecustomize.py").write_text(BREAKAGE)
    return {"PYTHONPATH": str(tmp_path)}


def test_a_broken_kernel_is_caught_and_the_server_answers_correctly(tiny, tmp_path, broken):
    prompt = random_ids(30)
    with serving(tmp_path, tiny[0], **broken) as server, Client(server.url) as client:
        reply = client.generate(prompt, max_tokens=12, ignore_eos=True)
        assert reply.token_ids == greedy(tiny[1], prompt, 12, eos_token_id=None)
        server.wait_until_idle()
        assert server.metric("kernels_replaced") == 1
        assert re.search(r"linear \(.*\) failed its check: it is wrong by", server.log)


def test_check_writes_a_report_and_needs_no_network(tiny, tmp_path):
    file = tmp_path / "report.txt"
    status, out, _ = nereid("check", "--output", file, "--model", tiny[0], HF_HUB_OFFLINE="1")
    report = file.read_text()
    assert status == 0, report
    assert {*out.splitlines()[:-1]} < {*report.splitlines()}
    counts = re.findall(r"(\d+) of (\d+) comparisons agree", out)
    assert len(counts) == 5
    assert all(int(agreeing) == int(made) > 5 for agreeing, made in counts)
    assert re.search(r"one stream: \d+ tokens/s, \d+% of what bandwidth allows", out)
    assert all(f"\n{fact}: " in out for fact in ("shared memory", "torch", "memory bandwidth"))
    assert report.count("replies (against the CPU): error") == 3
    assert all(f"  {op} (" in report for op in ("recur", "experts", "per_head"))


def test_check_fails_on_a_broken_kernel(tmp_path, broken):
    status, out, _ = nereid("check", "--output", tmp_path / "report.txt", **broken)
    assert status == 1
    assert re.search(r"linear \(.*\): FAILED, it is wrong by", out)


def test_check_says_at_once_that_it_cannot_write(tmp_path):
    status, _, error = nereid("check", "--output", tmp_path / "no" / "report.txt")
    assert status == 1
    assert "cannot write" in error
