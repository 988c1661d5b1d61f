"""The README, the guides and the examples print what they show."""

import ast

import pytest

from support.guides import aimed_at, follow
from support.manual import ROOT, matches


@pytest.mark.parametrize(
    "page", ["README.md", "docs/first-server.md", "docs/migrating.md", "docs/measuring.md"]
)
def test_a_guide_on_the_first_server(page, server, tmp_path):
    follow(page, tmp_path, server)


@pytest.mark.parametrize("page", ["docs/production.md", "docs/your-triton.md"])
def test_a_guide_that_starts_its_own_server(page, tmp_path):
    follow(page, tmp_path)


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda x: x.name)
def test_an_example(path, server, capsys):
    source = aimed_at(server, path.read_text())
    _, shown = ast.get_docstring(ast.parse(source)).split("It prints:")
    exec(compile(source, path, "exec"), {"__name__": "__main__"})
    printed = capsys.readouterr().out
    assert matches(shown, printed), printed
