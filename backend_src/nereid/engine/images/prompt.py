"""Where a prompt's images lie among its tokens, and what that means for pages and chunks."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

from nereid.errors import InvalidRequest
from nereid.text.image_layouts import ImageLayout
from nereid.text.images import ImageFile


class ImageRun(NamedTuple):
    """A stretch of consecutive tokens that belong to one image."""

    start: int
    stop: int
    image: int  # its number in the request
    first_feature: int
    # The rest is for M-RoPE, where a grid takes only as many positions as its longer side has.
    columns: int
    position: int  # of the grid's first token
    shift: int  # what is added to the positions of the text after it


@dataclass(eq=False)
class PlacedImage:
    file: ImageFile
    start: int
    stop: int
    tokens: int
    features: Any = None  # a tensor, once the image has been encoded


class PromptImages:
    """The images of one request, which all of its branches share."""

    def __init__(
        self, prompt: list[int], files: tuple[ImageFile, ...], layout: ImageLayout, two_way: bool
    ) -> None:
        self.placed: list[PlacedImage] = []
        self._runs: list[ImageRun] = []
        self._two_way = two_way
        shapes = [layout.shape(file.width, file.height) for file in files]
        places = [at for at, token in enumerate(prompt) if token == layout.token_id]
        if len(places) != (needed := sum(shape.tokens for shape in shapes)):
            raise InvalidRequest(
                f"images: they take {needed} of the token {layout.token}, and the prompt has "
                f"{len(places)}"
            )
        taken = shift = 0
        for number, (file, (runs, length, columns)) in enumerate(zip(files, shapes, strict=True)):
            own, taken = places[taken : taken + runs * length], taken + runs * length
            self.placed.append(PlacedImage(file, own[0], own[-1] + 1, len(own)))
            for first in range(0, len(own), length):
                start, position = own[first], own[first] + shift
                if own[first + length - 1] != start + length - 1:
                    raise InvalidRequest(f"images[{number}]: other tokens interrupt its own")
                shift += max(columns, length // columns) - length if columns else 0
                run = ImageRun(start, start + length, number, first, columns, position, shift)
                self._runs.append(run)

    @property
    def file_bytes(self) -> int:
        return sum(len(image.file.data) for image in self.placed)

    def digests(self, start: int, stop: int) -> bytes:
        """The digests of the images that begin among these tokens, for their page's cache key."""
        return b"".join(each.file.digest for each in self.placed if start <= each.start < stop)

    def unencoded(self, computed: int) -> Iterator[PlacedImage]:
        """The images that end after the computed tokens, and have no features yet."""
        return (each for each in self.placed if each.stop > computed and each.features is None)

    def chunk(self, computed: int, wanted: int, most: int) -> int:
        """Adjusts a chunk of `wanted` tokens to the images. Gives 0 while an image is awaited.

        Tokens that attend to each other both ways are never split: the chunk takes them all if that
        makes no more than `most` tokens, and stops before them if not.
        """
        if computed >= self._runs[-1].stop:
            return wanted
        end = computed + wanted
        if missing := next(self.unencoded(computed), None):
            end = min(end, missing.start)
        if self._two_way and (cut := self.runs_in(end, end)):
            end = cut[0].stop if cut[0].stop - computed <= most else cut[0].start
        return 0 if missing and missing.start <= computed else max(0, end - computed)

    def runs_in(self, start: int, stop: int) -> list[ImageRun]:
        return [run for run in self._runs[self._ended_by(start) :] if run.start < stop]

    def shift_at(self, slot: int) -> int:
        return self._runs[ended - 1].shift if (ended := self._ended_by(slot)) else 0

    def _ended_by(self, slot: int) -> int:
        return bisect_right(self._runs, slot, key=attrgetter("stop"))
