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


class Products:
    """The modules compute in float32, whatever the ops do."""

    def __init__(self, ops: Ops) -> None:
        self.ops = ops
        self.matrices: dict[str, list[Matrix]] = {}  # by parameter: one, or one for each expert

    @cached_property
    def dtype(self) -> torch.dtype:
        """Of the ops' activations."""
        table = next(iter(self.matrices.values()))[0]
        return self.ops.lookup(
            table, torch.zeros(1, dtype=torch.int32, device=self.ops.device)
        ).dtype


@dataclass(frozen=True, eq=False)
class Operand:
    name: str
    shape: tuple[int, ...]
    is_flipped: bool  # its last two axes are [inputs, outputs]
    products: Products | None = None  # without them, all results are zeros
    index: int = 0

    dtype = torch.float32

    @property
    def device(self) -> torch.device:
        return self.products.ops.device if self.products else torch.device("cpu")

    @property
    def T(self) -> "Operand":
        return replace(self._matrix(), shape=self.shape[::-1], is_flipped=not self.is_flipped)

    def __getitem__(self, index: Any) -> "Operand":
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
            case (Tensor() as x, Operand() as weight, *rest) if function is F.linear:
                bias = rest[0] if rest else kwargs.get("bias")
                return weight._multiply(x) if bias is None else weight._multiply(x) + bias
            case (Tensor() as x, Operand() as weight) if function in PRODUCTS and not kwargs:
                return weight.T._multiply(x)
            case (Tensor() as bias, x, Operand() as weight) if (
                function is torch.addmm and not kwargs
            ):
                return weight.T._multiply(x) + bias
            case (ids, Operand() as table) if function is F.embedding and not kwargs.get(
                "max_norm"
            ):
                return table._look_up(ids)
        given = [*args, *kwargs.values()]
        given += [item for each in given if isinstance(each, list | tuple) for item in each]
        raise NeedsValues(next(each.name for each in given if isinstance(each, Operand)))

    def _matrix(self, upright: bool = False) -> "Operand":
        if len(self.shape) != 2 or (upright and self.is_flipped):
            raise NeedsValues(self.name)
        return self

    def _multiply(self, x: Tensor) -> Tensor:
        outputs, inputs = self._matrix(upright=True).shape
        if not self.products or not x.numel():
            return x.new_zeros(*x.shape[:-1], outputs)
        rows = x.reshape(-1, inputs).to(self.products.dtype).contiguous()
        product = self.products.ops.linear(rows, self.products.matrices[self.name][self.index])
        return product.float().view(*x.shape[:-1], outputs)

    def _look_up(self, ids: Tensor) -> Tensor:
        count, width = self._matrix(upright=True).shape
        if not self.products:
            return torch.zeros(*ids.shape, width)
        if not 0 <= ids.min() <= ids.max() < count:  # the kernels would read past the table
            raise IndexError(f"{self.name} has only {count} rows")
        table = self.products.matrices[self.name][self.index]
        rows = self.products.ops.lookup(table, ids.flatten().int().contiguous())
        return rows.float().view(*ids.shape, width)
