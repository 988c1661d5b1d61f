"""Reads a Triton request's tensors into checked values."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from nereid.backend import tensors
from nereid.backend.tensors import DeliveryOptions, TensorSpec
from nereid.declared import S, build
from nereid.errors import InvalidRequest
from nereid.options import Options, PromptOptions
from nereid.settings import Settings
from nereid.text.images import ImageFile, check_image_count, read_images
from nereid.text.prompts import check_size, parse_messages
from nereid.text.template import Message
from nereid.text.tokenizer import Tokenizer

T = TypeVar("T")

MAX_DRAFT_LOGITS = 1 << 24
PROMPTS = (tensors.TEXT_INPUT, tensors.MESSAGES, tensors.INPUT_IDS)
ONE_PROMPT = "send exactly one of text_input and messages, or else input_ids"
EMPTY_IDS = "input_ids: expected at least 1 token"
EMPTY_TEXT = "text_input: it is empty, and needs at least 1 token"


class TokenizingJob(NamedTuple, Generic[T]):
    """Tokenizing, or reading of images, yet to be done. It holds nothing of Triton's request."""

    size: int  # of its input, in bytes
    run: Callable[[], T]


NO_IMAGES: TokenizingJob[tuple[ImageFile, ...]] = TokenizingJob(0, tuple)


class RequestInputs:
    def __init__(self, request: Any, max_bytes: int) -> None:
        self._arrays = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        self._max_bytes = max_bytes

    def get(self, tensor: TensorSpec) -> Any:
        """The tensor's value as Python data, or None if the client did not send it."""
        array, name = self._arrays.get(tensor.name), tensor.name
        if array is None:
            return None
        _check_count(name, array.size, MAX_DRAFT_LOGITS if tensor.rank == 2 else self._max_bytes)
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

    def rows(self) -> list["RequestInputs"]:
        """The inputs of each row of the batch. Triton has checked that the batch sizes agree."""
        if (ids := self._arrays.get(tensors.INPUT_IDS.name)) is not None:
            _check_count(tensors.INPUT_IDS.name, ids.size, self._max_bytes)  # with the padding
        rows = [copy.copy(self) for _ in next(iter(self._arrays.values()), ())]
        for index, row in enumerate(rows):
            row._arrays = {name: array[index] for name, array in self._arrays.items()}
        return rows

    def prompt(self) -> str | list[Message]:
        text: str | None = self.get(tensors.TEXT_INPUT)
        messages = self.get(tensors.MESSAGES)
        if (text is None) == (messages is None):
            raise InvalidRequest("send exactly one of text_input and messages")
        return parse_messages(messages) if text is None else text

    @property
    def image_count(self) -> int:
        array = self._arrays.get(tensors.IMAGES.name)
        return 0 if array is None else int(array.size)

    def images(self, settings: Settings) -> TokenizingJob[tuple[ImageFile, ...]]:
        """The job of reading the images' headers. Its size is 0 only if there are none."""
        if not self.image_count:
            return NO_IMAGES
        check_image_count(self.image_count, settings)
        sent = list(self._arrays[tensors.IMAGES.name].flat)
        return TokenizingJob(len(sent) + sum(map(len, sent)), partial(read_images, sent, settings))

    def tokens(
        self,
        tokenizer: Tokenizer,
        is_padded: bool = False,
        images: TokenizingJob[tuple[ImageFile, ...]] = NO_IMAGES,
    ) -> TokenizingJob[list[int]]:
        """The job of finding the prompt's token ids, from text, messages or ids."""
        if sum(tensor.name in self._arrays for tensor in PROMPTS) != 1:
            raise InvalidRequest(ONE_PROMPT)
        ids: list[int] | None = self.get(tensors.INPUT_IDS)
        if ids is None:
            encode = partial(tokenizer.encode, self.prompt(), self.prompt_options())
            texts = (array for array in self._arrays.values() if array.dtype.hasobject)
            return TokenizingJob(
                sum(len(text) for array in texts for text in array.flat),
                lambda: encode(images.run()),
            )
        while is_padded and ids and ids[-1] == -1:
            ids.pop()
        if not ids:
            raise InvalidRequest(EMPTY_IDS)
        return TokenizingJob(0, partial(tokenizer.take_ids, ids, self.prompt_options()))

    def options(self, struct: type[S], fields: list[TensorSpec]) -> S:
        values = {x.name: self.get(x) for x in fields if x.name in self._arrays}
        return build(struct, values, InvalidRequest)

    def prompt_options(self) -> PromptOptions:
        return self.options(PromptOptions, tensors.PROMPT_OPTIONS)

    def parameters(self) -> tuple[Options, DeliveryOptions]:
        values: dict[str, Any] = {}
        for tensor in tensors.PARAMETERS:
            value = self.get(tensor)
            if value is None or tensor is tensors.PAD_ID:
                continue
            name = tensors.OLDER_NAMES.get(tensor.name, tensor.name)
            if name in values and values[name] != value:
                raise InvalidRequest(f"{tensor.name}: it disagrees with {name}; send one of them")
            values[name] = value
        delivery = {
            name: values.pop(name) for name in DeliveryOptions.__struct_fields__ if name in values
        }
        return build(Options, values, InvalidRequest), DeliveryOptions(**delivery)


def _check_count(name: str, count: int, most: int) -> None:
    if count > most:
        raise InvalidRequest(f"{name}: {count} values, and the limit is {most}")
