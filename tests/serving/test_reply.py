"""Which way the error goes that ends an ensemble's request."""

import sys
from importlib import import_module
from unittest.mock import Mock, patch

import pytest

from nereid.engine.outputs import Output
from nereid.errors import NereidError, Overloaded, Unavailable


@pytest.mark.parametrize(
    ("error", "is_a_chunk"),
    [
        (Overloaded("full"), True),
        (Overloaded("full " * 20_000), False),
        (Unavailable("the engine died"), False),
        (NereidError("no shared memory"), False),
    ],
)
def test_only_a_short_error_that_is_no_fault_goes_through_postprocessing(error, is_a_chunk):
    utilities = Mock()
    request = Mock(
        **{
            "requested_output_names.return_value": ["chunk"],
            "parameters.return_value": "{}",
        }
    )
    with patch.dict(sys.modules, triton_python_backend_utils=utilities):
        module = import_module("nereid.backend.reply")
        with patch.object(module, "RequestTrace"):
            reply = module.Reply(request, Mock(), max_log_probs=0)
    reply.poll_cancelled()  # sends a heartbeat
    reply.fail(Output.failure(reply.id, error))
    assert request.get_response_sender().send.call_count == 2
    assert utilities.TritonError.called is not is_a_chunk
