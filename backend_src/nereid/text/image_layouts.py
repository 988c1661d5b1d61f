"""The tokens that stand for an image in a prompt, which follow from its size alone.

These are the sizes that transformers' image processors arrive at. They are worked out here because
a prompt is tokenized, and held to its limits, before any image is decoded, and without torch.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from nereid.errors import InvalidRequest
from nereid.text.images import ImageFile
from nereid.text.template import Message, reads_only_parts

TEXT_ONLY = "images: this server's model reads only text"


class ImageShape(NamedTuple):
    runs: int  # of image tokens, with other tokens between them
    length: int  # of each run
    columns: int = 0  # set if a run's tokens have positions on a grid

    @property
    def tokens(self) -> int:
        return self.runs * self.length


class Layout(Struct, frozen=True, kw_only=True, tag=True):
    """How a family of models writes an image into a prompt."""

    marker: str  # what the chat template writes for an image
    token: str  # whose embedding a row of the image's features replaces
    token_id: int

    def shape(self, width: int, height: int) -> ImageShape:
        raise NotImplementedError

    def text(self, width: int, height: int) -> str:
        """What the marker is replaced with."""
        return self.token * self.shape(width, height).tokens

    def expand(self, prompt: str, images: Sequence[ImageFile]) -> str:
        first, *rest = prompt.split(self.marker)
        if len(rest) != len(images):
            raise InvalidRequest(
                f"images: there are {len(images)}, and the prompt has {len(rest)} of "
                f"{self.marker}, which marks the place of each"
            )
        pairs = zip(images, rest, strict=True)
        return first + "".join(self.text(each.width, each.height) + after for each, after in pairs)


class FixedLayout(Layout, frozen=True):
    """Every image is scaled to one square."""

    length: int
    before: str
    after: str

    def shape(self, width: int, height: int) -> ImageShape:
        return ImageShape(1, self.length)

    def text(self, width: int, height: int) -> str:
        return self.before + super().text(width, height) + self.after


class GridLayout(Layout, frozen=True):
    """An image keeps its proportions, and has a token for each square of `side` pixels."""

    side: int
    min_pixels: int
    max_pixels: int

    def shape(self, width: int, height: int) -> ImageShape:
        side, sizes = self.side, (height, width)
        rows, columns = (round(size / side) for size in sizes)
        if rows * columns * side**2 > self.max_pixels:
            excess = math.sqrt(height * width / self.max_pixels)
            rows, columns = (max(1, math.floor(size / excess / side)) for size in sizes)
        elif rows * columns * side**2 < self.min_pixels:
            lack = math.sqrt(self.min_pixels / (height * width))
            rows, columns = (math.ceil(size * lack / side) for size in sizes)
        return ImageShape(1, rows * columns, columns)


class TiledLayout(Layout, frozen=True):
    """An image is scaled to `longest` pixels and cut into tiles. A last tile shows all of it."""

    length: int  # of a tile, in tokens
    tile: int
    longest: int
    boundary: str
    overview: str

    def shape(self, width: int, height: int) -> ImageShape:
        tiles = math.prod(self._tiles(width, height))
        return ImageShape(tiles + (tiles > 1), self.length)

    def text(self, width: int, height: int) -> str:
        (rows, columns), run = self._tiles(width, height), self.token * self.length
        last = f"{self.boundary}{self.overview}{run}{self.boundary}"
        if rows * columns == 1:
            return last
        lines = (
            "".join(f"{self.boundary}<row_{r + 1}_col_{c + 1}>{run}" for c in range(columns))
            for r in range(rows)
        )
        return "\n".join([*lines, "", last])

    def _tiles(self, width: int, height: int) -> tuple[int, int]:
        """The rows and columns of tiles. The image is scaled twice, and each rounding matters."""
        short = _shorter_side(width, height, self.longest)
        short = max(1, short + short % 2)
        width, height = (self.longest, short) if width >= height else (short, self.longest)
        along = math.ceil(max(width, height) / self.tile)
        across = math.ceil(_shorter_side(width, height, along * self.tile) / self.tile)
        return (across, along) if width >= height else (along, across)


ImageLayout = FixedLayout | GridLayout | TiledLayout


def _shorter_side(width: int, height: int, longer: int) -> int:
    return int(longer / (width / height) if width >= height else longer * (width / height))


def image_parts(messages: list[Message]) -> int:
    contents = (message.get("content") for message in messages)
    return sum(p["type"] == "image" for parts in contents if isinstance(parts, list) for p in parts)


def with_image_parts(messages: list[Message], count: int) -> list[Message]:
    """Gives each image a part. If none has one, they all go at the start of the last message."""
    if (found := image_parts(messages)) == count:
        return messages
    if found or not messages:
        raise InvalidRequest(
            f'images: there are {count}, and the messages have {found} parts of type "image"'
        )
    *earlier, last = messages
    return [*earlier, last | {"content": [{"type": "image"}] * count + _parts(last)}]


def with_content_for(messages: list[Message], template: str | None) -> list[Message]:
    """Makes each message's content plain text where it can be, or parts if the template insists."""
    needs_parts = reads_only_parts(template)

    def converted(message: Message) -> Message:
        if needs_parts:
            return message | {"content": _parts(message)}
        if isinstance(parts := message.get("content"), list) and not image_parts([message]):
            return message | {"content": "".join(part["text"] for part in parts)}
        return message

    return list(map(converted, messages))


def _parts(message: Message) -> list[dict[str, str]]:
    content = message.get("content") or ""
    return content if isinstance(content, list) else [{"type": "text", "text": content}]
