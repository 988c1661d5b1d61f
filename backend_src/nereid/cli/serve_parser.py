"""The arguments of `nereid serve`: a model, our flags and vLLM's, a file of them, and Triton's."""

import argparse
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from nereid.cli import flags, vllm_flags
from nereid.cli.config_file import ConfigEntry, read_entries
from nereid.cli.parser import Parser
from nereid.cli.vllm_flags import Alias, Refusal, Translation
from nereid.declared import Field
from nereid.serving.tritonserver import tritonserver_flags
from nereid.settings import LIST_SETTINGS, flag_for, sections, user_path

COMMON = (
    *("model", "served_model_name", "host", "api_port", "api_key", "device", "dtype", "quantize"),
    *("context_length", "max_batch_size", "tensor_parallel", "replicas", "lora"),
)
_REFUSALS = {flag: each for each in vllm_flags.REFUSALS for flag in each.flags.split()}
_TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


class _AliasAction(argparse.Action):
    """A flag that stands for any number of settings. Its `const` is the `Alias`."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: Any = None) -> None:
        try:
            translation = self.const.read(*values)
        except ValueError as cause:
            parser.error(f"{flag}: {cause}")
        for name, value in translation.settings.items():
            if name not in LIST_SETTINGS:
                setattr(namespace, name, value)
            elif value:
                setattr(namespace, name, [*getattr(namespace, name, []), *value])
        if translation.remark:
            namespace.remarks = [*namespace.remarks, f"{flag}: {translation.remark}"]


class ServeParser(Parser):
    """Merges the command line with --config. The result has only the settings that were given."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        end = args.index("--") if "--" in args else len(args)
        given = self._parse([_with_hyphens(word) for word in args[:end]], {})
        if model := given.pop("positional_model", None):
            if given.setdefault("model", model) != model:
                self.error(f"two models are given: {model!r:.200} and {given['model']!r:.200}")
        elif model is not None:
            self.error("the model's name is empty")
        from_file = self._read(given["config"]) if "config" in given else {}
        if "served_model_name" in given:
            from_file.pop("model_alias", None)  # the file's list is replaced as a whole
        remarks = from_file.get("remarks", []) + given["remarks"]
        own = {"remarks": remarks, "triton_arguments": self._for_triton(args[end + 1 :])}
        return argparse.Namespace(**{"ask": None} | from_file | given | own), []

    def about_unknown(self, flag: str) -> str:
        whole = re.sub(r"\..*|(?<=^-O)\d", "", flag)
        if whole in _REFUSALS:
            return f"vLLM's {whole} is not supported: {_REFUSALS[whole].advice}"
        if whole in self.flags:
            return f"{flag}: give {whole} one JSON object"
        if flag in tritonserver_flags():
            return f"{flag} is Triton's. Put it last, as in: nereid serve MODEL -- {flag}=VALUE"
        return super().about_unknown(flag)

    def _parse(self, words: Sequence[str], earlier: dict[str, Any]) -> dict[str, Any]:
        namespace = argparse.Namespace(**{"remarks": []} | earlier)
        return dict(vars(super().parse_known_args(words, namespace)[0]))

    def _read(self, path: Path) -> dict[str, Any]:
        found: dict[str, Any] = {}
        command = self.prog
        try:
            for entry in read_entries(path):
                self.prog = f"{command}: {entry.place}"  # every error begins with this
                found = self._parse(self._words(entry), found)
        finally:
            self.prog = command
        return found

    def _words(self, entry: ConfigEntry) -> list[str]:
        """The command-line words that a line of the file stands for."""
        _, flag, values = entry
        action = self.flags.get(flag)
        truth = _TRUTHS.get(values[0].lower()) if len(values) == 1 else None
        if flag in ("--config", "--help"):
            self.error(f"{flag} is for the command line")
        if not action:
            if flag in _REFUSALS and values[0].lower() == "false":
                return []
            self.error(self.about_unknown(flag))
        if action.nargs == 0:
            if truth is None:
                self.error(f"{flag}: expected true or false")
            opposite = "--" + flag[5:] if flag.startswith("--no-") else "--no-" + flag[2:]
            is_known = opposite in self.flags or opposite in _REFUSALS
            return [flag] if truth else [opposite] * is_known
        if action.nargs == "+":
            if any(value.startswith("-") for value in values):  # it would be read as a flag
                self.error(f"{flag}: a value cannot begin with -")
            return [flag, *values]
        if flag == "--allowed-origins":
            return [f"{flag}={','.join(values)}"]
        if len(values) > 1 and not isinstance(action, argparse._AppendAction):
            self.error(f"{flag}: expected one value")
        return [f"{flag}={value}" for value in values]

    def _for_triton(self, words: list[str]) -> list[str]:
        """Triton refuses a flag that it does not know, but passes over a stray word."""
        for before, word in pairwise(["", *words]):
            if not word.startswith("--") and not re.fullmatch(r"--[\w-]+", before):
                self.error(f"{word!r:.200} is after --, where only Triton's flags go")
        return words


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL] [FLAG ...] [-- TRITON_FLAG ...]"
    parser.epilog = (
        "Each setting is also a variable: --kv-cache-tokens is NEREID_KV_CACHE_TOKENS. A flag "
        "wins over --config, and that over a variable. Flags after -- go to Triton, which lists "
        "them under `nereid tritonserver --help`."
    )
    about = "A Hugging Face hub id, a folder, or a .gguf file."
    parser.add_argument("positional_model", nargs="?", metavar="MODEL", help=about)
    common = parser.add_argument_group("Common")
    declared = {field.name: field for fields in sections().values() for field in fields}
    for name in COMMON:
        _add_setting(common, declared[name])
    about = "A YAML file of flags and their values, with lines such as `api-port: 8080`."
    unset = argparse.SUPPRESS
    common.add_argument("--config", type=user_path, default=unset, metavar="FILE", help=about)
    about = "Once ready, stream a reply to this."
    common.add_argument("--ask", default=unset, metavar="TEXT", help=about)
    _add_vllm_flags(parser)
    for title, fields in sections().items():
        group = parser.add_argument_group(title)
        for field in fields:
            if field.name not in COMMON:
                _add_setting(group, field)


def _add_setting(group: argparse._ActionsContainer, field: Field) -> None:
    if field.name == "served_model_name":
        about = "The names that requests may give. Replies have the first. Unset: the model's"
        _add_alias(group, Alias("--served-model-name", about, _names, "+"), "NAME")
        return
    action = flags.add_field(group, field)
    action.default = argparse.SUPPRESS
    if field.name == "dtype":
        action.type = lambda name: vllm_flags.DTYPES.get(name, name)
    if field.default is False:
        off = "--no-" + flag_for(field.name)[2:]
        _add_alias(group, Alias(off, "", lambda: Translation({field.name: False}), 0))


def _names(first: str, *others: str) -> Translation:
    return Translation({"served_model_name": first, "model_alias": others})


def _add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    about = "Those that ask for what Nereid always does, as --enable-prefix-caching, are accepted."
    group = parser.add_argument_group("vLLM's flags", about)
    for alias in vllm_flags.ALIASES:
        _add_alias(group, alias)
    for flag in vllm_flags.IGNORED_SWITCHES:
        _add_alias(group, Alias(flag, "", lambda: Translation({}), 0))
    for flag in vllm_flags.IGNORED_OPTIONS:
        _add_alias(group, Alias(flag, "", lambda _: Translation({})))
    for refusal in vllm_flags.REFUSALS:
        if refusal.accepted:
            _add_alias(group, _partly_accepted(refusal))


def _partly_accepted(refusal: Refusal) -> Alias:
    def read(value: str) -> Translation:
        if value not in refusal.accepted:
            raise ValueError(f"{value!r:.60} is not supported: {refusal.advice}")
        return Translation({})

    return Alias(refusal.flags, "", read)


def _add_alias(group: argparse._ActionsContainer, alias: Alias, metavar: str = "VALUE") -> None:
    group.add_argument(
        *alias.flags.split(),
        action=_AliasAction,
        const=alias,
        nargs=alias.nargs,
        default=argparse.SUPPRESS,
        metavar=metavar,
        help=alias.about.replace("`", "") + "." if alias.about else argparse.SUPPRESS,
    )


def _with_hyphens(word: str) -> str:
    """vLLM reads --max_model_len as --max-model-len."""
    return re.sub(r"^--[\w-]+(?=[=.]|$)", lambda flag: flag[0].replace("_", "-"), word)
