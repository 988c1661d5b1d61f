"""Writes the files that follow from the declared settings and tensors: `make generated`."""

from pathlib import Path
from typing import Any

from msgspec import inspect

from nereid.backend import tensors
from nereid.backend.configs import model_configs
from nereid.declared import Field, fields_of
from nereid.options import Options
from nereid.settings import Settings, flag_for

ROOT = Path(__file__).parents[1]
TABLES_FOLLOW = "<!-- The rest of this page is written by `make generated`. -->"


def generated_files() -> dict[Path, str]:
    files = {ROOT / "model_repository" / n / "config.pbtxt": t for n, t in model_configs().items()}
    for page, tables in {"settings.md": _settings(), "tensors.md": _tensors()}.items():
        path = ROOT / "docs" / page
        introduction = path.read_text().partition(TABLES_FOLLOW)[0]
        files[path] = f"{introduction}{TABLES_FOLLOW}\n\n{tables}"
    return files


def _settings() -> str:
    rows = [
        [f"`{flag_for(field.name)}`", _default(field), _range(field), field.description]
        for field in fields_of(Settings)
    ]
    return _table(["flag", "default", "values", "meaning"], rows)


def _tensors() -> str:
    fields = {field.name: field for field in fields_of(Options) + fields_of(tensors.Delivery)}
    inputs = []
    for tensor in [tensors.TEXT_INPUT, tensors.MESSAGES, tensors.TRUNCATE, *tensors.PARAMETERS]:
        if tensor not in tensors.NEUTRAL_ONLY:
            field = fields.get(tensor.name)
            limits = [_default(field), _range(field)] if field else ["", ""]
            inputs.append([*_name_and_type(tensor), *limits, tensor.description])
    neutral = [
        [
            *_name_and_type(tensor),
            "any" if value is None else f"`{value}`" if value != "" else "empty",
        ]
        for tensor, value in tensors.NEUTRAL_ONLY.items()
    ]
    outputs = [[*_name_and_type(tensor), tensor.description] for tensor in tensors.OUTPUTS]
    return "\n".join(
        [
            "## Inputs\n",
            _table(["name", "type", "default", "values", "meaning"], inputs),
            "## Inputs accepted only where they change nothing\n",
            _table(["name", "type", "value"], neutral),
            "## Outputs\n",
            _table(["name", "type", "meaning"], outputs),
        ]
    )


def _name_and_type(tensor: tensors.Tensor) -> list[str]:
    return [f"`{tensor.name}`", tensor.type + " list" * tensor.is_list]


def _default(field: Field) -> str:
    value = str(field.default).lower() if isinstance(field.default, bool) else field.default
    return "" if value is None else f"`{value}`"


def _range(field: Field) -> str:
    kind: Any = field.type
    if isinstance(kind, inspect.LiteralType):
        return ", ".join(map(str, kind.values))
    if isinstance(kind, inspect.VarTupleType):
        item: Any = kind.item_type
        return f"up to {kind.max_length}, of {item.max_length} characters"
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
