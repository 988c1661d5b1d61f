"""Reads the commands and programs that the manual shows."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    """Each block's text, with continued lines joined."""
    found = re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)
    return [re.sub(r"\\\n *", "", block) for block in found]


def transcript(page):
    """The commands of the page's `console` blocks, each with what it is shown to print."""
    return re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", "".join(blocks(page, "console")), re.M)


def arguments_of(program, page):
    """For each of the page's commands that runs the program, the words that follow its name."""
    lines = "".join(blocks(page, "sh")).splitlines() + [line for line, _ in transcript(page)]
    for words in (shlex.split(line.removesuffix("&"), comments=True) for line in lines):
        for index, word in enumerate(words):
            if word == program and all("=" in each for each in words[:index]):
                yield words[index + 1 :]


def matches(shown, printed):
    """`...` stands for any text, and a run of white space for any other."""
    parts = (re.escape(part.strip()) for part in " ".join(shown.split()).split("..."))
    return bool(re.fullmatch(".*?".join(parts), " ".join(printed.split())))
