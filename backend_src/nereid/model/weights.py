"""Strict access to a checkpoint's tensors: a missing, misshapen or unused one is an error."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nereid.errors import StartupError
from nereid.ops.quantized import Format, Weight


@dataclass(frozen=True)
class Stored:
    path: Path
    key: str
    shape: tuple[int, ...]
    loaded: Tensor | None = None
    format: Format | None = None

    def read_packed(self, *part: slice) -> Weight:
        """As `read`, but a quantized matrix stays so."""
        return self.read(*part)

    def read(self, *part: slice) -> Tensor:
        if self.loaded is not None:
            return self.loaded[part]
        # Opened for each tensor, so that the file's pages do not pile up beside the packed copy.
        with safe_open(self.path, "pt") as file:
            tensor: Tensor = file.get_slice(self.key)[part] if part else file.get_tensor(self.key)
        return tensor


class Weights:
    def __init__(
        self, files: Sequence[Path | Stored], prefix: str = "", ignored: tuple[str, ...] = ()
    ) -> None:
        self._unread = {
            stored.key.removeprefix(prefix): stored
            for item in files
            for stored in ([item] if isinstance(item, Stored) else _contents(item))
            if not stored.key.endswith(ignored)
        }
        self.parameter_count = sum(math.prod(stored.shape) for stored in self._unread.values())

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def keep_only(self, prefix: str) -> None:
        """If any name has this prefix: drops the prefix from those, and drops the rest."""
        kept = {k.removeprefix(prefix): v for k, v in self._unread.items() if k.startswith(prefix)}
        self._unread = kept or self._unread

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self._unread:
            raise StartupError(f"the checkpoint has no tensor {name}")
        return self._unread[name].shape

    def take(self, name: str, *shape: int) -> Tensor:
        return self.claim(name, *shape).read()

    def claim(self, name: str, *shape: int) -> Stored:
        """As `take`, for a tensor of which only parts will be read."""
        if self.shape(name) != shape:
            stored = self._unread[name]
            raise StartupError(
                f"{stored.key} in {stored.path.name} has shape {list(stored.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        return self._unread.pop(name)

    def take_ids(
        self, name: str, count: int, below: int, relative: bool = False
    ) -> NDArray[np.int64]:
        """Token ids. If relative, each is stored as its distance from its own index."""
        ids: NDArray[np.int64] = self.take(name, count).long().numpy() + np.arange(count) * relative
        if not 0 <= ids.min() <= ids.max() < below:
            raise StartupError(f"{name} names a token that is not in 0 to {below - 1}")
        return ids

    def check_all_taken(self) -> None:
        if self._unread:
            stored = self._unread[min(self._unread)]
            raise StartupError(
                f"{stored.path.name} holds {stored.key}, for which config.json has no place"
            )


def _contents(path: Path) -> list[Stored]:
    if path.suffix != ".safetensors":
        # Drafters are published as pickles. Read this way, they can hold nothing but tensors.
        tensors = torch.load(path, "cpu", weights_only=True)
        return [Stored(path, k, tuple(v.shape), v.detach()) for k, v in tensors.items()]
    try:
        with safe_open(path, "pt") as file:
            keys = file.keys()
            return [Stored(path, key, tuple(file.get_slice(key).get_shape())) for key in keys]
    except SafetensorError as cause:
        raise StartupError(f"{path.name} is damaged or incomplete: {cause}") from cause
