"""The fuzzer's seeds, and each input with which it has found a fault. These need no atheris."""

from pathlib import Path

import pytest

from fuzz.targets import TARGETS

FINDINGS = sorted(Path(__file__).with_name("findings").iterdir())
CASES = {f"{name}-seed{n}": x for name in TARGETS for n, x in enumerate(TARGETS[name].seeds)}
CASES |= {path.name: path.read_bytes() for path in FINDINGS}


@pytest.mark.timeout(120)
@pytest.mark.parametrize("case", CASES)
def test_an_input_gives_a_result_or_our_own_error(case):
    assert TARGETS[case.partition("-")[0]].run(CASES[case]) is None
