"""Turns images, as a program has them, into the bytes that a server takes."""

import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol


class Saveable(Protocol):
    """A Pillow image."""

    def save(self, fp: Any, format: str) -> None: ...


# A file's bytes, its path, a data URL, or a Pillow image.
Image = bytes | str | os.PathLike[str] | Saveable


def image_bytes(image: Image) -> bytes:
    """The bytes to send. Raises OSError for an unreadable file, and TypeError for another type."""
    if isinstance(image, bytes):
        return image
    if isinstance(image, str) and image.lower().startswith(("data:", "http://", "https://")):
        return image.encode()
    if isinstance(image, str | os.PathLike):
        return Path(os.path.expanduser(image)).read_bytes()  # noqa: PTH111 (~a.png is a name too)
    if not hasattr(image, "save"):
        raise TypeError(f"expected bytes, a path, a data URL or a Pillow image, not {type(image)}")
    return _as_png(image)


def take_images(prompt: Any, images: Sequence[Image] | None) -> tuple[Any, list[bytes]]:
    """Gives the prompt with bare image parts, and the images: those in its parts, then `images`.

    A part is transformers' {"type": "image", "image": ...} or OpenAI's `image_url`. A URL is never
    taken for a path, as messages may come from someone else.
    """
    if images is not None and not isinstance(images, list | tuple):
        raise TypeError(f"expected a list of images, not {type(images).__name__}")
    found: list[bytes] = []

    def bare(part: Any) -> Any:
        match part:
            case {"type": "image", "image": image} if not isinstance(image, str):
                found.append(image_bytes(image))
            case (
                {"type": "image", "image": str(url)}
                | {"type": "image", "url": str(url)}
                | {"type": "image_url", "image_url": {"url": str(url)} | str(url)}
            ):
                found.append(url.encode())
            case _:
                return part
        return {"type": "image"}

    def without_images(message: Any) -> Any:
        if isinstance(message, Mapping) and isinstance(parts := message.get("content"), list):
            return {**message, "content": list(map(bare, parts))}
        return message

    if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
        prompt = list(map(without_images, prompt))
    return prompt, found + [image_bytes(image) for image in images or ()]


def _as_png(image: Any) -> bytes:
    """Encodes a Pillow image without loss, and keeps its rotation tag."""
    if image.mode not in ("1", "L", "LA", "P", "I;16", "RGB", "RGBA"):
        image = image.convert("RGB")
    image.save(file := io.BytesIO(), "PNG", exif=image.getexif(), compress_level=1)
    return file.getvalue()
