"""Names the extra to install, before a command would fail to import what it needs."""

import importlib.util

from nereid.errors import StartupError

ENGINE = ("torch", "transformers", "psutil")
GATEWAY = ("starlette", "uvicorn")


def require(extra: str, *modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise StartupError(f"this needs {module}: install Nereid with its [{extra}] extra")
