"""Reads the commands and programs that the manual shows."""

import re
import shlex
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


class Step(NamedTuple):
    language: str  # console or python
    code: str
    shown: str  # what the page says that it prints


def blocks(page):
    """The language and the text of each fenced block."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S)


def steps(page):
    """Each command of a `console` block, and each `python` block with the `text` that follows."""
    for (language, text), after in pairwise([*blocks(page), ("", "")]):
        if language == "python":
            yield Step(language, text, after[1] if after[0] == "text" else "")
        elif language == "console":
            for command in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", _joined(text), re.M):
                yield Step(language, *command)


def arguments_of(program, page):
    """For each of the page's commands that runs the program, the words that follow its name."""
    lines = "".join(_joined(text) for kind, text in blocks(page) if kind == "sh").splitlines()
    lines += [step.code for step in steps(page) if step.language == "console"]
    for words in (shlex.split(line, comments=True) for line in lines):
        for index, word in enumerate(words):
            if word == program and all("=" in each for each in words[:index]):
                yield words[index + 1 :]


def matches(shown, printed):
    """`...` stands for any text, and a run of white space for any other."""
    parts = (re.escape(part.strip()) for part in " ".join(shown.split()).split("..."))
    return bool(re.fullmatch(".*?".join(parts), " ".join(printed.split())))


def _joined(commands):
    return re.sub(r"\\\n *", "", commands)
