"""Finds a `tritonserver`, and gives its Python backend this interpreter and its packages."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

from nereid.errors import StartupError
from nereid.serving.host_check import obstacles

MODEL_REPOSITORY = (Path(__file__).parents[1] / "model_repository").resolve()


def tritonserver_command() -> tuple[list[str], dict[str, str]]:
    """The command and its environment: the nvidia-pytriton wheel's, else the one on the PATH."""
    wheel = importlib.util.find_spec("pytriton")
    if wheel and wheel.origin:
        return _bundled(Path(wheel.origin).parent / "tritonserver")
    if installed := shutil.which("tritonserver"):
        return [installed], dict(os.environ)
    advice = "; ".join(obstacles()) or "install Nereid with its [server] extra"
    raise StartupError(f"there is no tritonserver: {advice}")


def tritonserver_flags() -> list[str]:
    """The flags that Triton's help lists, or none if it cannot be run."""
    with suppress(StartupError, OSError, subprocess.TimeoutExpired):
        command, environment = tritonserver_command()
        done = subprocess.run(
            [*command, "--help"], env=environment, capture_output=True, timeout=10
        )
        return re.findall(r"^  (--[\w-]+)", (done.stdout + done.stderr).decode(), re.MULTILINE)
    return []


def _bundled(root: Path) -> tuple[list[str], dict[str, str]]:
    version = "{}.{}".format(*sys.version_info)
    stub = root / "python_backend_stubs" / version / "triton_python_backend_stub"
    if not stub.exists():
        raise StartupError(f"the bundled tritonserver has no backend for Python {version}")
    library = f"libpython{version}.so.1.0"
    folders = [Path(sysconfig.get_config_var("LIBDIR")), Path(sys.base_prefix, "lib")]
    libpython = next((folder for folder in folders if (folder / library).exists()), None)
    if libpython is None:
        raise StartupError(
            f"Triton needs {library}, which is not in {folders[0]}: install it "
            f"(libpython{version} on Debian), or use a Python built with --enable-shared"
        )
    libraries = [libpython, root.parents[1] / "nvidia_pytriton.libs", os.getenv("LD_LIBRARY_PATH")]
    environment = os.environ | {
        "LD_LIBRARY_PATH": os.pathsep.join(str(path) for path in libraries if path),
        # The stub runs isolated and ignores PYTHONPATH. It takes on the first python3 on the PATH.
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
    }
    backends = _backend_directory(root / "backends" / "python", stub)
    return [str(root / "bin" / "tritonserver"), f"--backend-directory={backends}"], environment


def _backend_directory(backend: Path, stub: Path) -> Path:
    """Links the Python backend and this Python's stub into one folder, as Triton wants them.

    The wheel keeps one stub for each Python, elsewhere.
    """
    files = backend / "libtriton_python.so", backend / "triton_python_backend_utils.py", stub
    try:
        cache = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache")
        directory = cache / "nereid" / f"backends-{hashlib.sha256(bytes(stub)).hexdigest()[:16]}"
        (directory / "python").mkdir(parents=True, exist_ok=True)
        for file in files:
            with suppress(FileExistsError):
                (directory / "python" / file.name).symlink_to(file)
    except (OSError, RuntimeError) as cause:  # the second is for a user who has no home
        raise StartupError(
            f"cannot make a folder for Triton's backend ({cause}); set XDG_CACHE_HOME to a folder "
            "that this user may write"
        ) from None
    return directory
