"""What can be checked of the manual without running its commands."""

import re

import pytest

from nereid.cli.main import make_parser
from support.manual import PAGES, ROOT, arguments_of, matches

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@every_page
def test_commands_are_understood(page):
    for arguments in arguments_of("nereid", page):
        if arguments[0] != "tritonserver":
            assert make_parser().parse_args(arguments).run
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert set(re.findall(r"(?:^|`)make ([a-z-]+)", page.read_text(), re.M)) <= set(targets)


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert listed == {page.name for page in (ROOT / "docs").iterdir()}


def test_files_that_are_named_for_contributors_exist():
    for page in ("CONTRIBUTING.md", "docs/architecture.md"):
        for path in re.findall(r"`(\w+/[\w/.]*)`", (ROOT / page).read_text()):
            folders = ("", "client", "backend_src/nereid", "backend_src/nereid/ops/cpu")
            assert any((ROOT / folder / path).exists() for folder in folders), path


def test_troubleshooting_quotes_messages_that_the_code_has():
    files = [*(ROOT / "backend_src").rglob("*.py"), *(ROOT / "client").rglob("*.py")]
    code = "".join(file.read_text() for file in [*files, ROOT / "pyproject.toml"])
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    messages = re.findall(r"`(.*?)`", " ".join(cells))
    assert messages
    assert [message for message in messages if message not in code] == []


def test_only_an_ellipsis_and_white_space_are_free_in_what_is_shown():
    assert matches('{..."a": 1.5}\n', '{"b": 2,\n"a":  1.5}')
    assert not matches('{..."a": 1.5}', '{"a": 125}')
    assert not matches("Paris", "Paris, France")
