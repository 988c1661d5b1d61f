"""A request's image files: checked from their headers, and decoded only when they are needed."""

import binascii
import hashlib
import io
from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct
from PIL import ExifTags, Image, UnidentifiedImageError

from nereid.errors import InvalidRequest
from nereid.settings import Settings

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_ASPECT_RATIO = 200
# What sets an image upright, by its EXIF orientation.
UPRIGHTING = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
QUARTER_TURNS = (5, 6, 7, 8)  # those that swap width and height


class ImageFile(Struct, frozen=True, array_like=True):
    data: bytes
    digest: bytes
    # The size is as the image is shown, after any rotation.
    width: int
    height: int


def read_images(sent: Sequence[bytes], settings: Settings) -> tuple[ImageFile, ...]:
    """Checks images, each a file's bytes or a data URL, without decoding a pixel."""
    check_image_count(len(sent), settings)
    files = [_without_url(f"images[{index}]", data) for index, data in enumerate(sent)]
    check_image_bytes(sum(map(len, files)), settings)
    return tuple(
        _read(f"images[{index}]", data, settings.max_image_pixels)
        for index, data in enumerate(files)
    )


def check_image_count(count: int, settings: Settings) -> None:
    if count > settings.max_images:
        raise InvalidRequest(
            f"images: {count} are over the limit of {settings.max_images} (--max-images)"
        )


def check_image_bytes(size: int, settings: Settings) -> None:
    if size > settings.max_image_bytes:
        raise InvalidRequest(
            f"images: {size} bytes are over the limit of {settings.max_image_bytes} "
            "(--max-image-bytes)"
        )


def decode(file: ImageFile) -> Image.Image:
    """The file's first frame in RGB, upright, and on white where it is transparent."""
    image: Image.Image = Image.open(io.BytesIO(file.data), formats=FORMATS)
    # Not `ImageOps.exif_transpose`, which writes the tags again and fails on odd ones.
    if (orientation := _orientation(image)) in UPRIGHTING:
        image = image.transpose(UPRIGHTING[orientation])
    if image.mode == "I;16":  # which `convert` would clip to white
        image = image.point(lambda level: level / 257)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _without_url(name: str, data: bytes) -> bytes:
    if data[:8].lower().startswith((b"http://", b"https://")):
        raise InvalidRequest(f"{name}: only the gateway fetches URLs; send the file or a data URL")
    if data[:5].lower() != b"data:":
        return data
    head, _, body = data.partition(b",")
    if not head.lower().endswith(b";base64"):
        raise InvalidRequest(f"{name}: expected a data URL like data:image/png;base64,...")
    try:
        return binascii.a2b_base64(body + b"==")  # some encoders leave the padding out
    except binascii.Error as cause:
        raise InvalidRequest(f"{name}: its data URL is not valid base64: {cause}") from None


def _read(name: str, data: bytes, max_pixels: int) -> ImageFile:
    too_large = f"over the limit of {max_pixels} (--max-image-pixels)"
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as image:
            width, height = image.size[::-1] if _orientation(image) in QUARTER_TURNS else image.size
    except UnidentifiedImageError:
        raise InvalidRequest(f"{name}: it is not a PNG, JPEG, WebP or GIF file") from None
    except Image.DecompressionBombError:
        raise InvalidRequest(f"{name}: its pixels are far {too_large}") from None
    except Exception as cause:  # Pillow raises many types for a damaged file
        raise InvalidRequest(f"{name}: it cannot be read: {cause}") from None
    if width * height > max_pixels:
        raise InvalidRequest(f"{name}: {width} x {height} pixels are {too_large}")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise InvalidRequest(
            f"{name}: at {width} x {height}, one side is over {MAX_ASPECT_RATIO} times the other"
        )
    return ImageFile(data, hashlib.sha256(data).digest(), width, height)


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # viewers too show an image whose tags are damaged
        # PNG's own method would decode the pixels, to look for a tag behind them.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    return 1
