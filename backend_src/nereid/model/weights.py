"""Strict access to a checkpoint's tensors: a missing, misshapen or unused one is an error."""

import math
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from nereid.errors import StartupError
from nereid.model.spec import Names


class Weights:
    def __init__(self, files: list[Path], names: Names) -> None:
        self._unread: dict[str, tuple[Path, str]] = {}
        self.parameter_count = 0
        for path in files:
            try:
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118 (it is not a mapping)
                        if not key.endswith(names.ignored):
                            self._unread[key.removeprefix(names.prefix)] = (path, key)
                            self.parameter_count += math.prod(file.get_slice(key).get_shape())
            except SafetensorError as cause:
                raise StartupError(f"{path.name} is damaged or incomplete: {cause}") from cause

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._unread:
            raise StartupError(f"the checkpoint has no tensor {name}")
        path, key = self._unread.pop(name)
        # Opened for each tensor, so that the file's pages do not pile up beside the packed copy.
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(key)
        if tensor.shape != shape:
            raise StartupError(
                f"{key} in {path.name} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        return tensor

    def check_all_taken(self) -> None:
        if self._unread:
            path, key = min(self._unread.values())
            raise StartupError(f"{path.name} holds {key}, for which config.json has no place")
