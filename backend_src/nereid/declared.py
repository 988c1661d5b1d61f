"""Settings and request options are structs whose annotations hold their limits and their help."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from nereid.errors import NereidError

S = TypeVar("S", bound=msgspec.Struct)


@dataclass(frozen=True)
class Field:
    name: str
    type: inspect.Type
    default: Any
    description: str

    @property
    def item_type(self) -> inspect.Type:
        """The type of a list's items, or the field's own type if it is no list."""
        return self.type.item_type if isinstance(self.type, inspect.VarTupleType) else self.type


def fields_of(struct: type[msgspec.Struct]) -> list[Field]:
    info = inspect.type_info(struct)
    assert isinstance(info, inspect.StructType)
    fields = []
    for field in info.fields:
        annotated = field.type.types[0] if isinstance(field.type, inspect.UnionType) else field.type
        assert isinstance(annotated, inspect.Metadata)
        description = (annotated.extra_json_schema or {})["description"]
        fields.append(Field(field.name, annotated.type, field.default, description))
    return fields


def build(struct: type[S], values: Mapping[str, Any], error: type[NereidError]) -> S:
    """Checks and converts the values. A bad one raises `error`, naming the field and its limit."""
    try:
        return msgspec.convert(values, struct, strict=False)
    except msgspec.ValidationError as cause:
        reason = str(cause).replace("`", "").replace(" | null", "")
        found = re.fullmatch(r"(.*) - at \$\.(\w+).*", reason)
        if not found:
            raise error(reason) from None
        reason, name = found.groups()
        kind = next(field.type for field in fields_of(struct) if field.name == name)
        if isinstance(kind, inspect.LiteralType):
            reason = "expected one of " + ", ".join(str(value) for value in kind.values if value)
        given = f"{values[name]!r:.60}"
        raise error(f"{name}: {reason[0].lower()}{reason[1:]} (given {given})") from None
