"""Agent libraries run a tool loop through the gateway, against a model that is scripted to call."""

import pytest

from support.agent_model import AFTERTHOUGHT, ANSWER, QUESTION, RESULT, save_agent_model
from support.server import serving


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    save_agent_model(folder / "model")
    flags = ["--served-model-name=parrot", "--stream-interval-ms=0"]
    with serving(folder, folder / "model", *flags) as started:
        yield started


def test_each_calls_the_tool_and_gets_the_answer(server, run_script):
    found = run_script("agents", "with_agents.py", server.api_url, "parrot", QUESTION, RESULT)
    assert len(found) == 14
    for name, (answer, ports) in found.items():
        is_inline = name in ("langchain", "langchain, streamed")  # which is Chat Completions
        expected = f"{AFTERTHOUGHT}\n</think>\n\n{ANSWER}" if is_inline else ANSWER
        assert (answer, ports) == (expected, ["29200"]), name
