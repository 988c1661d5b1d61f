"""Reads a Triton request's tensors into checked values."""

from typing import Any

from nereid.backend import tensors
from nereid.backend.tensors import Delivery, Tensor
from nereid.declared import build
from nereid.errors import InvalidRequest
from nereid.options import Options, PromptOptions
from nereid.text.prompts import check_size

MAX_DRAFT_LOGITS = 1 << 24


class Inputs:
    def __init__(self, request: Any, max_bytes: int) -> None:
        self._arrays = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        self._max_bytes = max_bytes

    def get(self, tensor: Tensor) -> Any:
        """The value, or None if it was not sent."""
        array, name = self._arrays.get(tensor.name), tensor.name
        if array is None:
            return None
        most = MAX_DRAFT_LOGITS if tensor.rank == 2 else self._max_bytes
        if array.size > most:
            raise InvalidRequest(f"{name}: {array.size} values, and the limit is {most}")
        if tensor.rank == 2:
            return array.tobytes()
        if tensor.type == "STRING":
            check_size(name, sum(map(len, array.flat)), self._max_bytes)
            try:
                values = [item.decode() for item in array.flat]
            except UnicodeDecodeError as cause:
                raise InvalidRequest(f"{name}: byte {cause.start} is not valid UTF-8") from None
        elif tensor.type == "FP32" and not tensor.rank:
            # By way of its shortest decimal, so that the 0.01 that a client sent is not below 0.01.
            values = [float(str(item)) for item in array.flat]
        else:
            values = array.ravel().tolist()
        return values if tensor.rank else values[0]

    def prompt_options(self) -> PromptOptions:
        values = {x.name: self.get(x) for x in tensors.PROMPT_OPTIONS if x.name in self._arrays}
        return build(PromptOptions, values, InvalidRequest)

    def parameters(self) -> tuple[Options, Delivery]:
        values: dict[str, Any] = {}
        for tensor in tensors.PARAMETERS:
            value = self.get(tensor)
            if value is None or tensor is tensors.PAD_ID:
                continue
            name = tensors.OLDER_NAMES.get(tensor.name, tensor.name)
            if name in values and values[name] != value:
                raise InvalidRequest(f"{tensor.name}: it disagrees with {name}; send one of them")
            values[name] = value
        delivery = {name: values.pop(name) for name in Delivery.__struct_fields__ if name in values}
        return build(Options, values, InvalidRequest), Delivery(**delivery)
