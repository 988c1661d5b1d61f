"""Writes the files that follow from the declared settings and tensors: `make generated`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from msgspec import inspect

from nereid.backend import tensors
from nereid.backend.configs import model_configs
from nereid.backend.vllm.config import model_config as vllm_config
from nereid.cli import vllm_flags
from nereid.declared import Field, fields_of
from nereid.options import EmbeddingOptions, Options, PromptOptions
from nereid.settings import flag_for, sections

ROOT = Path(__file__).parents[1]
TABLES_FOLLOW = "<!-- The rest of this page is written by `make generated`. -->"


def generated_files() -> dict[Path, str]:
    configs = model_configs() | {"vllm_model": vllm_config()}
    files = {ROOT / "model_repository" / n / "config.pbtxt": t for n, t in configs.items()}
    for page, tables in {"settings.md": _settings(), "tensors.md": _tensors()}.items():
        path = ROOT / "docs" / page
        introduction = path.read_text().partition(TABLES_FOLLOW)[0]
        files[path] = f"{introduction}{TABLES_FOLLOW}\n\n{tables}"
    return files


def _settings() -> str:
    tables = {title: _flags(fields) for title, fields in sections().items()}
    return _sections(tables | {"vLLM's flags": _vllm_flags()})


def _flags(fields: list[Field]) -> str:
    rows = [[f"`{flag_for(x.name)}`", _default(x), _flag_meaning(x)] for x in fields]
    return _table(["flag", "default", "meaning"], rows)


def _flag_meaning(field: Field) -> str:
    is_obvious = _range(field.type) in ("0 or more", "1 or more", "over 0")  # of a count or a time
    return _meaning(field.description, None if is_obvious else field)


def _vllm_flags() -> str:
    def quoted(flags: Iterable[str]) -> str:
        return ", ".join(f"`{flag}`" for flag in flags)

    rows = [[quoted(alias.flags.split()), alias.about] for alias in vllm_flags.ALIASES]
    ignored = quoted(vllm_flags.IGNORED_SWITCHES + vllm_flags.IGNORED_OPTIONS)
    rows.append([ignored, "accepted, and not needed"])
    refused = "Any other is refused. For those that people often use, the error says what to do."
    return f"{_table(['in vLLM', 'here'], rows)}\n{refused}\n"


def _tensors() -> str:
    prompt = [tensors.TEXT_INPUT, tensors.MESSAGES, tensors.INPUT_IDS, tensors.IMAGES]
    prompt += tensors.PROMPT_OPTIONS
    general = {tensor.name for tensor in tensors.PARAMETERS}
    own = [tensor for tensor in tensors.EMBEDDING_OPTIONS if tensor.name not in general]
    shared = ", ".join(f"`{x.name}`" for x in tensors.EMBEDDING_OPTIONS if x.name in general)
    tables = {
        "Inputs": _inputs([*prompt, *tensors.PARAMETERS, tensors.COMPLETED_TURNS]),
        "Outputs": _outputs(tensors.OUTPUTS),
        "Inputs of `embedding`": f"A prompt with its options, {shared}, and:\n\n{_inputs(own)}",
        "Outputs of `embedding`": _outputs(tensors.EMBEDDING_OUTPUTS),
    }
    return _sections(tables)


def _sections(tables: dict[str, str]) -> str:
    return "\n".join(f"## {title}\n\n{table}" for title, table in tables.items())


def _inputs(inputs: list[tensors.TensorSpec]) -> str:
    structs = (PromptOptions, Options, EmbeddingOptions, tensors.DeliveryOptions)
    fields, rows = {field.name: field for each in structs for field in fields_of(each)}, []
    for tensor in inputs:
        field = fields.get(tensor.name)
        default = f" Default: {value}." if field and (value := _default(field)) else ""
        rows.append([*_name_and_type(tensor), _meaning(tensor.description + default, field)])
    return _table(["name", "type", "meaning"], rows)


def _outputs(outputs: list[tensors.TensorSpec]) -> str:
    rows = [[*_name_and_type(tensor), tensor.description] for tensor in outputs]
    return _table(["name", "type", "meaning"], rows)


def _name_and_type(tensor: tensors.TensorSpec) -> list[str]:
    return [f"`{tensor.name}`", tensor.type + ("", " list", " table")[tensor.rank]]


def _meaning(description: str, field: Field | None) -> str:
    values = _range(field.type) if field else ""
    return f"{description} ({values})" if values else description


def _default(field: Field) -> str:
    """The default as Markdown, or nothing if it is unset, empty or off."""
    if field.default is False or field.default in (None, "", b"", ()):
        return ""
    return "`true`" if field.default is True else f"`{field.default}`"


def _range(kind: Any) -> str:
    if isinstance(kind, inspect.LiteralType):
        return ", ".join(str(value) for value in kind.values if value)
    if isinstance(kind, inspect.VarTupleType):
        return f"{kind.max_length} at most, each {_range(kind.item_type)}"
    if isinstance(kind, inspect.StrType) and kind.max_length:
        return f"up to {kind.max_length} characters"
    if not isinstance(kind, inspect.IntType | inspect.FloatType):
        return ""
    low = f"over {kind.gt:g}" if kind.ge is None else f"{kind.ge:g}"
    if kind.le is None or kind.le >= 1e6:
        return low if kind.ge is None else f"{low} or more"
    return f"{low} to {kind.le:g}"


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text)
