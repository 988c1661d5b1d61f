"""The bound on a body's nesting, and what the gateway imports."""

import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nereid.gateway.api_error import ApiError
from nereid.gateway.bodies import MAX_DEPTH, parse_json


def test_the_gateway_imports_nothing_of_the_model():
    code = (
        "import sys, nereid.gateway.server, nereid.cli.gateway;"
        "assert not {'torch', 'transformers', 'tokenizers', 'psutil'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0


@given(st.text('[]{}"\\a', max_size=8), st.integers(MAX_DEPTH - 1, MAX_DEPTH + 2))
def test_nesting_is_measured_whatever_the_strings_hold(text, depth):
    value = text
    for level in range(depth):
        value = {text: value} if level % 2 else [text, value]
    if depth <= MAX_DEPTH:
        assert parse_json(json.dumps(value).encode()) == value
    else:
        with pytest.raises(ApiError, match="nested"):
            parse_json(json.dumps(value).encode())
