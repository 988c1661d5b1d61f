"""The slots for adapters beside a model's matrices, and how an adapter gets into one."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from nereid.errors import InvalidRequest, StartupError
from nereid.model.lora.peft_folder import ModuleAdapter, read_adapter
from nereid.model.lora.projection import Projection, Projections
from nereid.model.spec import TensorNames
from nereid.ops.interface import RANK_UNIT, Ops


class LoraCapacity(NamedTuple):
    """How many adapters fit at once, up to which rank, and on which modules."""

    slots: int
    rank: int
    modules: frozenset[str] | None = None  # None allows every module

    @property
    def padded_rank(self) -> int:
        return self.rank + -self.rank % RANK_UNIT

    def covers(self, matrix: Projections) -> bool:
        return self.modules is None or any(part.module in self.modules for part in matrix)

    def values(self, matrices: list[Projections]) -> int:
        parts = (part for matrix in filter(self.covers, matrices) for part in matrix)
        return self.slots * self.padded_rank * sum(p.width + len(p.columns) for p in parts)


class LoraBuffers:
    """One rank's slots. Its methods raise InvalidRequest for an adapter that cannot be served."""

    def __init__(
        self, ops: Ops, room: LoraCapacity, matrices: list[Projections], names: TensorNames
    ) -> None:
        self.room, self._ops, self._names = room, ops, names
        self._shapes = {part.module: part.shape for matrix in matrices for part in matrix}
        self.low_ranks = {
            matrix: ops.blank_low_rank(
                len(matrix[0].columns),
                tuple(part.width for part in matrix),
                room.slots,
                room.padded_rank,
            )
            for matrix in filter(room.covers, matrices)
        }

    def check(self, path: str) -> dict[str, ModuleAdapter]:
        """Checks an adapter's config, names and shapes, and gives its modules."""
        with refusing_bad_files(path):
            modules = read_adapter(Path(path), self._names)
            for name, module in modules.items():
                self._check_module(name, module)
            return modules

    def write(self, slot: int, path: str) -> Iterator[None]:
        """Puts an adapter in a slot, and yields after each of the `low_ranks`."""
        modules = self.check(path)
        for matrix, low_rank in self.low_ranks.items():
            for index, part in enumerate(matrix):
                with refusing_bad_files(path):
                    down, up = self._read(modules.get(part.module), part)
                self._ops.fill_low_rank(low_rank, slot, index, down, up)
            yield

    def _check_module(self, name: str, module: ModuleAdapter) -> None:
        shape = module.up.shape[0], module.down.shape[1]
        if name not in self._shapes:
            # Training on text leaves a vision tower's lora_B at zero, where it has no effect.
            if module.up.read().any():
                raise StartupError(f"{name:.200} is not a projection that this model can adapt")
        elif shape != self._shapes[name]:
            raise StartupError(
                f"it is for another base model: its {name} is {list(shape)}, "
                f"and this model's is {list(self._shapes[name])}"
            )
        elif module.rank > self.room.rank:
            raise StartupError(
                f"{name} has rank {module.rank}, and the limit is {self.room.rank} "
                "(--max-lora-rank)"
            )

    def _read(self, module: ModuleAdapter | None, part: Projection) -> tuple[Tensor, Tensor]:
        """Reads this rank's share. Where ranks split the inputs, their terms sum to the whole."""
        if module is None:
            return torch.empty(0, len(part.columns)), torch.empty(part.width, 0)
        down = module.down.read()[:, part.columns.start : part.columns.stop]
        whole = module.up.read().float() * module.scale
        up = torch.cat([whole[rows.start : rows.stop] for rows in part.rows])
        up = up[list(part.order)] if part.order else up
        down, up = down.to(self._ops.dtype), up.to(self._ops.dtype)
        # The static ops multiply every slot by zeros, so such a value would spoil other requests.
        if not (down.isfinite().all() and up.isfinite().all()):
            raise StartupError(f"{part.module} holds a value that is not finite in {up.dtype}")
        return down, up


@contextmanager
def refusing_bad_files(path: str) -> Iterator[None]:
    try:
        yield
    except Exception as cause:  # a bad config or file raises many types
        # The message goes to a client, who is not told where the server keeps its files.
        raise InvalidRequest(str(cause).replace(f"{path}/", "")) from cause
