"""Image files as people have them, and as they should not."""

import base64
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile

from nereid.errors import InvalidRequest
from nereid.settings import Settings
from nereid.text.images import decode, read_images
from nereid_client.images import image_bytes
from support.images import disc, saved

UPRIGHT = disc("red", (64, 48))
UPRIGHT.paste("blue", (0, 0, 16, 16))
GREY = UPRIGHT.convert("L")
# By EXIF orientation: what a camera did to the scene before it stored it.
STORED = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
STORED |= {6: "ROTATE_90", 7: "TRANSVERSE", 8: "ROTATE_270"}


def turned(orientation, format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return saved(UPRIGHT.transpose(Image.Transpose[STORED[orientation]]), format, exif=exif)


def cut_out():
    """Black where it is transparent, as editors leave it."""
    pixels = np.array(UPRIGHT.convert("RGBA"))
    pixels[(pixels == 255).all(-1)] = 0
    return Image.fromarray(pixels)


def claiming(width, height):
    """A PNG file whose header gives this size."""
    file = saved(GREY)
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


FILES = {
    **{format: (saved(UPRIGHT, format), UPRIGHT) for format in ("PNG", "JPEG", "WEBP", "GIF")},
    **{f"JPEG, orientation {n}": (turned(n, "JPEG"), UPRIGHT) for n in STORED},
    **{f"{format}, turned": (turned(6, format), UPRIGHT) for format in ("PNG", "WEBP")},
    **{f"{x}, transparent": (saved(cut_out(), x), UPRIGHT) for x in ("PNG", "WEBP", "GIF")},
    "damaged tags": (saved(UPRIGHT, "WEBP", exif=b"Exif\0\0no tags at all"), UPRIGHT),
    "progressive": (saved(UPRIGHT, "JPEG", progressive=True), UPRIGHT),
    "a phone's two frames": (saved(UPRIGHT, "MPO", save_all=True, append_images=[GREY]), UPRIGHT),
    "animated": (saved(UPRIGHT, "WEBP", save_all=True, append_images=[GREY]), UPRIGHT),
    "palette": (saved(UPRIGHT.convert("P")), UPRIGHT),
    "CMYK": (saved(UPRIGHT.convert("CMYK"), "JPEG"), UPRIGHT),
    "grey": (saved(GREY, "JPEG"), GREY),
    "grey with alpha": (saved(cut_out().convert("LA")), GREY),
    "16-bit grey": (saved(Image.fromarray(np.array(GREY, np.uint16) * 257)), GREY),
    "data URL": (b"data:image/jpeg;base64," + base64.encodebytes(saved(UPRIGHT)), UPRIGHT),
    "unpadded": (b"DATA:;BASE64," + base64.b64encode(saved(UPRIGHT)).rstrip(b"="), UPRIGHT),
    "Pillow's CMYK": (image_bytes(UPRIGHT.convert("CMYK")), UPRIGHT),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_seen_as_a_viewer_shows_it(name):
    data, shown = FILES[name]
    (file,) = read_images([data], Settings())
    image = decode(file)
    assert (image.mode, image.size, (file.width, file.height)) == ("RGB", (64, 48), (64, 48))
    assert np.abs(np.array(image, float) - np.array(shown.convert("RGB"))).mean() < 6


def test_a_pillow_image_keeps_its_rotation_tag(tmp_path):
    (tmp_path / "phone.jpg").write_bytes(turned(6, "JPEG"))
    with Image.open(tmp_path / "phone.jpg") as opened:
        (file,) = read_images([image_bytes(opened)], Settings())
    assert decode(file).getpixel((4, 4))[2] > 200


@pytest.mark.parametrize(
    ("sent", "limits", "cause"),
    [
        ([b""], {}, r"images\[0\]: it is not a PNG, JPEG, WebP or GIF"),
        ([saved(GREY), saved(GREY, "TIFF")], {}, r"images\[1\]: it is not a PNG"),
        ([saved(GREY, "JPEG")[:30]], {}, r"images\[0\]: it"),
        ([b"data:image/png,abc"], {}, "expected a data URL like"),
        ([b"data:image/png;base64,a"], {}, "not valid base64"),
        ([b"http://127.0.0.1/a.png"], {}, "only the gateway fetches"),
        ([saved(GREY)] * 3, {"max_images": 2}, r"3 are over the limit of 2 \(--max-images"),
        ([saved(GREY)] * 2, {"max_image_bytes": len(saved(GREY))}, "--max-image-bytes"),
        ([saved(GREY)], {"max_image_pixels": 64 * 48 - 1}, "64 x 48 pixels are over"),
        ([claiming(9000, 9000)], {}, "9000 x 9000 pixels are over"),
        ([claiming(60000, 60000)], {}, "far over the limit"),
        ([claiming(4000, 10)], {}, "one side is over 200 times the other"),
    ],
    ids=range(12),
)
def test_a_file_is_refused_without_being_decoded(sent, limits, cause, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(InvalidRequest, match=cause):
        read_images(sent, Settings(**limits))
