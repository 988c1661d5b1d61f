"""The bound on a body's nesting, how long it is kept, and what the gateway imports."""

import asyncio
import gc
import json
import subprocess
import sys
import weakref
from unittest.mock import AsyncMock, Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nereid.gateway.api_error import ApiError
from nereid.gateway.bodies import MAX_DEPTH, parse_json
from nereid.gateway.endpoint import Endpoint
from nereid.settings import Settings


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


def test_a_refused_request_is_freed_without_a_collection(request):
    contexts = weakref.WeakSet()

    async def refuse(context):
        contexts.add(context)
        raise ApiError("no")

    async def run():
        state = {"bodies": Mock(), "refusals": Mock(), "model": None}
        scope, send = {"type": "http", "method": "GET", "headers": [], "state": state}, AsyncMock()
        endpoint = Endpoint(refuse, lambda error: (400, {}), Settings())
        await endpoint(scope, asyncio.Event().wait, send)
        return send.call_args_list[0].args[0]["status"]

    gc.disable()
    request.addfinalizer(gc.enable)
    assert asyncio.run(run()) == 400
    assert not contexts
