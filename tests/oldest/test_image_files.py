"""Decoding with the oldest Pillow: `make oldest`."""

import subprocess

import numpy as np
import pytest
from PIL import Image

from support.images import saved
from support.server import ROOT

OLDEST = ROOT / ".oldest"
pytestmark = pytest.mark.skipif(not OLDEST.exists(), reason="`make oldest` installs what it needs")

DECODE = """
import sys
from nereid.settings import Settings
from nereid.text.images import decode, read_images
(file,) = read_images([sys.stdin.buffer.read()], Settings())
sys.stdout.buffer.write(decode(file).tobytes())
"""


def test_16_bit_grey_is_not_clipped_to_white():
    levels = np.arange(256, dtype=np.uint16).reshape(16, 16)
    file, command = saved(Image.fromarray(levels * 257)), [OLDEST / "bin/python", "-c", DECODE]
    pixels = np.frombuffer(subprocess.check_output(command, input=file, timeout=60), np.uint8)
    np.testing.assert_allclose(pixels, levels.repeat(3), atol=1)
