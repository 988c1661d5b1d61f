"""Stands in for a module's weight, so that its own code multiplies by a placed matrix."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nereid.ops.interface import Matrix, Ops

PRODUCTS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.__matmul__)


class NeedsValues(Exception):
    """A module does more with the named weight than the ops can."""


class LoadedMatrices:
    """The matrices behind a model's proxies, and the ops that multiply by them."""

    def __init__(self, ops: Ops) -> None:
        self.ops = ops
        self.by_name: dict[str, list[Matrix]] = {}  # by parameter: one, or one for each expert

    @cached_property
    def dtype(self) -> torch.dtype:
        """The type of the ops' activations. The modules themselves compute in float32."""
        table = next(iter(self.by_name.values()))[0]
        return self.ops.lookup(
            table, torch.zeros(1, dtype=torch.int32, device=self.ops.device)
        ).dtype


@dataclass(frozen=True, eq=False)
class WeightProxy:
    """Takes a parameter's place, and turns torch's products and lookups into the ops'."""

    name: str
    shape: tuple[int, ...]
    is_flipped: bool  # its last two axes are [inputs, outputs]
    matrices: LoadedMatrices | None = None  # without them, all results are zeros
    index: int = 0

    dtype = torch.float32

    @property
    def device(self) -> torch.device:
        return self.matrices.ops.device if self.matrices else torch.device("cpu")

    @property
    def T(self) -> "WeightProxy":
        return replace(self._matrix(), shape=self.shape[::-1], is_flipped=not self.is_flipped)

    def __getitem__(self, index: Any) -> "WeightProxy":
        is_number = isinstance(index, int) or (isinstance(index, Tensor) and not index.dim())
        if len(self.shape) != 3 or not is_number:
            raise NeedsValues(self.name)
        return replace(self, shape=self.shape[1:], index=int(index))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        raise NeedsValues(self.name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Tensor:
        kwargs = kwargs or {}
        match args:
            case (Tensor() as x, WeightProxy() as weight, *rest) if function is F.linear:
                bias = rest[0] if rest else kwargs.get("bias")
                return weight._multiply(x) if bias is None else weight._multiply(x) + bias
            case (Tensor() as x, WeightProxy() as weight) if function in PRODUCTS and not kwargs:
                return weight.T._multiply(x)
            case (Tensor() as bias, x, WeightProxy() as weight) if (
                function is torch.addmm and not kwargs
            ):
                return weight.T._multiply(x) + bias
            case (ids, WeightProxy() as table) if function is F.embedding and not kwargs.get(
                "max_norm"
            ):
                return table._look_up(ids)
        given = [*args, *kwargs.values()]
        given += [item for each in given if isinstance(each, list | tuple) for item in each]
        raise NeedsValues(next(each.name for each in given if isinstance(each, WeightProxy)))

    def _matrix(self, upright: bool = False) -> "WeightProxy":
        if len(self.shape) != 2 or (upright and self.is_flipped):
            raise NeedsValues(self.name)
        return self

    def _multiply(self, x: Tensor) -> Tensor:
        outputs, inputs = self._matrix(upright=True).shape
        if not self.matrices or not x.numel():
            return x.new_zeros(*x.shape[:-1], outputs)
        rows = x.reshape(-1, inputs).to(self.matrices.dtype).contiguous()
        product = self.matrices.ops.linear(rows, self.matrices.by_name[self.name][self.index])
        return product.float().view(*x.shape[:-1], outputs)

    def _look_up(self, ids: Tensor) -> Tensor:
        count, width = self._matrix(upright=True).shape
        if not self.matrices:
            return torch.zeros(*ids.shape, width)
        if not 0 <= ids.min() <= ids.max() < count:  # the kernels would read past the table
            raise IndexError(f"{self.name} has only {count} rows")
        table = self.matrices.by_name[self.name][self.index]
        rows = self.matrices.ops.lookup(table, ids.flatten().int().contiguous())
        return rows.float().view(*ids.shape, width)
