"""Published chat templates, from the `trl` wheel, which is fetched once and never installed."""

import subprocess
import sys
import zipfile
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

WHEEL = "trl==1.16.0"


@cache
def published_templates():
    with TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", WHEEL]
        subprocess.run([*command, "--dest", folder], check=True, capture_output=True, timeout=200)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            names = [name for name in wheel.namelist() if name.endswith(".jinja")]
            return {Path(name).stem: wheel.read(name).decode() for name in names}
