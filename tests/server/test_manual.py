"""The README, the guides and the examples print what they show."""

import ast

import pytest

from support.agent_model import OPENS_REPLY
from support.guides import aimed_at, follow
from support.manual import ROOT, matches
from support.models import SMOL, greedy, user
from support.scripted import save_scripted
from support.server import running, serving, wait_until
from support.templates import published_templates


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/first-server.md",
        "docs/migrating.md",
        "docs/measuring.md",
        "docs/gateway.md",
    ],
)
def test_a_guide_on_the_first_server(page, server, tmp_path):
    follow(page, tmp_path, server)


@pytest.mark.long
@pytest.mark.parametrize("name", ["migrating", "choosing", "adapters", "your-triton", "production"])
def test_a_guide_that_starts_its_own_server(name, tmp_path):
    follow(f"docs/{name}.md", tmp_path)


@pytest.mark.long
def test_make_run_answers_and_keeps_serving(tmp_path, smol, smol_tokenizer):
    question = user("In two sentences, why is the sea salty?")
    ids = smol_tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_dict=False
    )
    beginning = smol_tokenizer.decode(greedy(smol, ids, 8))
    # The test's ports follow the command, and reach `nereid serve` as ARGS.
    script = 'exec make -C "$CHECKOUT" --assume-old=.venv/installed run ARGS="--dtype=float $*"'
    variables = {"CHECKOUT": str(ROOT), "NEREID_MODEL": SMOL}
    with running(tmp_path, ["bash", "-c", script, "serve"], **variables) as server:
        wait_until(lambda: beginning in server.log, 60)
        follow("README.md", tmp_path, server)


@pytest.mark.long
def test_the_tool_loops_with_a_scripted_model_for_the_real_one(tmp_path):
    """The guide's model is 3 GB. A folder of its name holds one that recites what is shown."""
    model = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    calling = [
        f"When is high tide at Dover?{OPENS_REPLY}",
        "Ask.\n</think>\n\n<tool_call>\n<function=high_tide>\n<parameter=port>\nDo",
        "ver\n</parameter>\n</function>\n</tool_call>",
    ]
    answering = [
        f"12:05\n</tool_response>{OPENS_REPLY}",
        "Tell.\n</think>\n\nThe high tide at Dover is currently at 12:05.",
    ]
    save_scripted(tmp_path / model, [calling, answering], published_templates()["qwen3_8"])
    with serving(tmp_path, model) as server:
        follow("docs/agents.md", tmp_path, server)
        follow("docs/clients.md", tmp_path, server)


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda x: x.name)
def test_an_example(path, server, capsys):
    source = aimed_at(server, path.read_text())
    _, shown = ast.get_docstring(ast.parse(source)).split("It prints:")
    exec(compile(source, path, "exec"), {"__name__": "__main__"})
    printed = capsys.readouterr().out
    assert matches(shown, printed), printed
