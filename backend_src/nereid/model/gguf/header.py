"""A GGUF file's metadata and its list of tensors, over all its splits."""

import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gguf
from numpy.typing import NDArray

from nereid.errors import StartupError
from nereid.model.extents import Extent, stamp_of
from nereid.model.gguf.ollama import is_vision_tensor, standard_metadata

SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
REQUIRED: Any = object()


class TensorInfo(NamedTuple):
    kind: str
    shape: tuple[int, ...]  # in torch's order
    extent: Extent


class MetadataSection:
    """The metadata under a prefix. It tracks unread keys, since one might change the results."""

    def __init__(self, metadata: dict[str, Any], prefix: str) -> None:
        self._prefix = prefix
        self._left = {
            k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)
        }

    def take(self, key: str, default: Any = REQUIRED) -> Any:
        if default is REQUIRED and key not in self._left:
            raise StartupError(f"its metadata has no {self._prefix}{key}")
        return self._left.pop(key, default)

    def number(self, key: str, default: Any = REQUIRED) -> Any:
        value = self.take(key, default)
        if isinstance(value, list | str):
            raise StartupError(f"its {self._prefix}{key} is not one number")
        return value

    def per_layer(self, key: str, layers: int, default: Any = REQUIRED) -> list[Any]:
        """The file gives a list, or one value for all the layers."""
        value = self.take(key, default)
        if isinstance(value, list) and len(value) != layers:
            raise StartupError(
                f"its {self._prefix}{key} has {len(value)} values for {layers} layers"
            )
        return value if isinstance(value, list) else [value] * layers

    def expect(self, key: str, *allowed: Any) -> None:
        if (value := self.take(key, allowed[0])) not in allowed:
            raise self.refusal(key, value)

    def check_all_taken(self, harmless: str) -> None:
        for key, value in self._left.items():
            if not re.fullmatch(harmless, key):
                raise self.refusal(key, value)

    def refusal(self, key: str, value: Any) -> StartupError:
        return StartupError(f"its {self._prefix}{key} = {value!r:.60} is not supported")


class Header(NamedTuple):
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def read_header(name: str, find: Callable[[str], Path]) -> Header:
    """Reads a model's header from any split's name. `find` gives the path of a split."""
    names = [name]
    if split := SPLIT.fullmatch(name):
        names = [f"{split[1]}-{n + 1:05}-of-{split[2]}.gguf" for n in range(int(split[2]) or 1)]
    parts = [_read_one(find(each)) for each in names]
    whole = parts[0]._replace(tensors={})
    for index, part in enumerate(parts):
        place = part.metadata.get("split.no", 0), part.metadata.get("split.count") or 1
        if not all(isinstance(number, int) for number in place):
            raise StartupError(f"{part.path.name} is damaged: its split is not numbered")
        if place != (index, len(parts)):
            raise StartupError(
                f"{part.path.name} is split {place[0] + 1} of {place[1]}, but is not named so"
            )
        for key in sorted(part.tensors.keys() & whole.tensors.keys()):
            raise StartupError(f"{part.path.name} repeats {key} from an earlier split")
        whole.tensors.update(part.tensors)
    if (count := whole.metadata.get("split.tensors.count")) not in (None, len(whole.tensors)):
        raise StartupError(f"its splits hold {len(whole.tensors)} tensors, and should hold {count}")
    text = {k: v for k, v in whole.tensors.items() if not is_vision_tensor(k, whole.metadata)}
    return Header(whole.path, standard_metadata(whole.metadata), text)


def _read_one(path: Path) -> Header:
    if not path.is_file():
        raise StartupError(f"{path.name} is missing")
    stamp = stamp_of(path.stat())
    try:
        reader = _Reader(path)
        metadata = {
            key: field.parts[-1] if field.types == [gguf.GGUFValueType.ARRAY] else field.contents()
            for key, field in reader.fields.items()
        }
    except (ValueError, KeyError, IndexError, OverflowError, struct.error) as cause:
        raise StartupError(f"{path.name} is damaged, incomplete or not GGUF: {cause}") from cause
    if reader.byte_order != "I":
        raise StartupError(f"{path.name} is for machines of the other byte order")
    tensors = {}
    for tensor in reader.tensors:
        shape = tuple(tensor.shape.tolist()[::-1])
        if not shape:
            raise StartupError(f"{path.name} is damaged: {tensor.name!r:.80} has no dimensions")
        extent = Extent(path, stamp, tensor.data_offset, tensor.n_bytes // max(shape[0], 1))
        tensors[tensor.name] = TensorInfo(tensor.tensor_type.name, shape, extent)
    return Header(path, metadata, tensors)


class _Reader(gguf.GGUFReader):
    def _get(
        self, offset: int, dtype: Any, count: int = 1, override_order: Any = None
    ) -> NDArray[Any]:
        values = super()._get(offset, dtype, count, override_order)
        if len(values) < count:
            raise ValueError(f"it ends early, after {len(self.data)} bytes")
        return values

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """Reads an array as one list. The library takes seconds over a vocabulary."""
        if raw_type != gguf.GGUFValueType.ARRAY or self.byte_order != "I":
            return super()._get_field_parts(orig_offs, raw_type)
        data, at = self.data.data, int(orig_offs) + 12
        item_type, count = struct.unpack_from("=IQ", data, at - 12)
        if item_type == gguf.GGUFValueType.STRING:
            items = []
            for _ in range(count):
                start, at = at + 8, at + 8 + struct.unpack_from("=Q", data, at)[0]
                items.append(str(data[start:at], "utf-8"))
        else:
            numbers = self._get(at, self.gguf_scalar_to_np[item_type], count)
            items, at = numbers.tolist(), at + numbers.nbytes
        return at - int(orig_offs), [items], [0], [gguf.GGUFValueType.ARRAY]
