"""`--config FILE`: a YAML mapping from the names of flags to their values, as vLLM reads it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import yaml

from nereid.errors import StartupError

_NULLS = ("", "~", "null", "Null", "NULL")


class ConfigEntry(NamedTuple):
    place: str  # the file and the line, for errors
    flag: str
    values: list[str]  # a mapping is one value, in JSON


class _TextLoader(yaml.BaseLoader):  # type: ignore[misc]
    """Keeps all but nulls as text. YAML's types would make `off` false, and a revision a number."""

    def construct_scalar(self, node: yaml.ScalarNode) -> str | None:
        return None if not node.style and node.value in _NULLS else str(node.value)


def read_entries(path: Path) -> list[ConfigEntry]:
    try:
        return list(_entries(path))
    except OSError as cause:
        raise StartupError(f"cannot read {path}: {cause.strerror}") from None
    except yaml.MarkedYAMLError as cause:  # its own text quotes a line, maybe the API key's
        line = f", line {cause.problem_mark.line + 1}" if cause.problem_mark else ""
        raise StartupError(f"{path}{line}: not valid YAML: {cause.problem}") from None
    except yaml.reader.ReaderError as cause:
        raise StartupError(f"{path} is not UTF-8 text: {cause.reason}") from None
    except RecursionError:
        raise StartupError(f"{path} is nested too deeply") from None


def _entries(path: Path) -> Iterator[ConfigEntry]:
    loader, seen = _TextLoader(path.read_bytes()), set()
    root = loader.get_single_node()
    if not isinstance(root, yaml.MappingNode):
        raise StartupError(f"{path}: expected lines such as `max-model-len: 8192`")
    for key, node in root.value:
        place = f"{path}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise StartupError(f"{place}: expected the name of a flag")
        flag = "--" + key.value.removeprefix("--").replace("_", "-")
        if flag in seen:
            raise StartupError(f"{place}: {key.value} is given twice")
        seen.add(flag)
        value = loader.construct_document(node)
        items = value if isinstance(value, list) else [value]
        if values := [x if isinstance(x, str) else json.dumps(x) for x in items if x is not None]:
            yield ConfigEntry(place, flag, values)
