"""Reads a Triton request's tensors into checked values."""

from typing import Any

from nereid.backend import tensors
from nereid.backend.tensors import Delivery, Tensor
from nereid.declared import build
from nereid.errors import InvalidRequest
from nereid.options import Options
from nereid.text.prompts import check_size


class Inputs:
    def __init__(self, request: Any, max_bytes: int) -> None:
        self._arrays = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        self._max_bytes = max_bytes

    def get(self, tensor: Tensor, called: str | None = None) -> Any:
        """The value, or None if it was not sent. `called` is the name that the client used."""
        array, name = self._arrays.get(tensor.name), called or tensor.name
        if array is None:
            return None
        if array.size > self._max_bytes:
            raise InvalidRequest(f"{name}: {array.size} values, and the limit is {self._max_bytes}")
        if tensor.type == "STRING":
            check_size(name, sum(map(len, array.flat)), self._max_bytes)
            try:
                values = [item.decode() for item in array.flat]
            except UnicodeDecodeError as cause:
                raise InvalidRequest(f"{name}: byte {cause.start} is not valid UTF-8") from None
        elif tensor.type == "FP32":
            # By way of its shortest decimal, so that the 0.01 that a client sent is not below 0.01.
            values = [float(str(item)) for item in array.flat]
        else:
            values = array.ravel().tolist()
        return values if tensor.is_list else values[0]

    def truncate(self) -> int | None:
        count: int | None = self.get(tensors.TRUNCATE)
        if count is not None and count < 1:
            raise InvalidRequest(f"truncate: expected int >= 1 (given {count})")
        return count

    def parameters(self) -> tuple[Options, Delivery]:
        values: dict[str, Any] = {}
        for tensor in tensors.PARAMETERS:
            value = self.get(tensor)
            if value is None:
                continue
            if tensor in tensors.NEUTRAL_ONLY:
                _check_neutral(tensor, value)
                continue
            name = tensors.OLDER_NAMES.get(tensor.name, tensor.name)
            if name in values and values[name] != value:
                raise InvalidRequest(f"{tensor.name}: it disagrees with {name}; send one of them")
            values[name] = value
        delivery = {name: values.pop(name) for name in Delivery.__struct_fields__ if name in values}
        return build(Options, values, InvalidRequest), Delivery(**delivery)


def _check_neutral(tensor: Tensor, value: Any) -> None:
    neutral = tensors.NEUTRAL_ONLY[tensor]
    if neutral is not None and any(x != neutral for x in (value if tensor.is_list else [value])):
        raise InvalidRequest(f"{tensor.name}: only {neutral!r} is supported")
