"""An argument parser whose errors are one line, with a suggestion."""

import argparse
import difflib
import re
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, **options: Any) -> None:
        # No abbreviations: a later flag would change what one means.
        super().__init__(prog, allow_abbrev=False, **options)

    @property
    def flags(self) -> dict[str, argparse.Action]:
        return self._option_string_actions

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message.removeprefix('argument ')}\n")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Refuses unknown arguments here, as only a command's own parser can suggest its flags."""
        arguments, unknown = super().parse_known_args(args, namespace)
        if unknown:
            self.error(self._complaint_about(unknown))
        return arguments, []

    def about_unknown(self, flag: str) -> str:
        return f"unknown flag {flag}. {self.suggestion(flag, self.flags)}"

    def suggestion(self, given: str, known: Iterable[str]) -> str:
        bare = {name.lstrip("-"): name for name in known}
        given = given.lstrip("-").lower()
        longer = [name for name in bare if given and name.startswith(given)]
        close = longer[:3] or difflib.get_close_matches(given, bare, n=1, cutoff=0.7)
        return (
            f"Did you mean {' or '.join(map(bare.__getitem__, close))}?" if close else "See --help."
        )

    def _complaint_about(self, unknown: Sequence[str]) -> str:
        # An unknown flag is named first, as the other words may be its values, and secret.
        for word in unknown:
            if flag := re.match(r"-[\w.-]+(?==|$)", word):
                return self.about_unknown(flag[0])
        return f"unexpected argument {unknown[0]!r:.200}. See --help."

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.nargs == argparse.PARSER and value not in (commands := action.choices or ()):
            self.error(f"unknown command {value!r:.200}. {self.suggestion(value, commands)}")
        super()._check_value(action, value)
