"""Transformers' model without weights, and the hook that its attention calls."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from nereid.errors import StartupError

HOOKED = "nereid"
PROBED = "nereid_probe"  # the same hook, but it is given a MaskRule

Attend = Callable[..., Tensor]  # module, queries, keys, values, mask, options
_attend: ContextVar[Attend] = ContextVar("attend")

OWN_MASK = "it makes its own attention mask, or adds a bias such as ALiBi to it"


@dataclass(frozen=True)
class MaskRule:
    """The rule that would make a mask, for any positions. Modules may only pass it on."""

    is_seen: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # sequence, head, query, key

    def __getattr__(self, name: str) -> Any:
        raise (AttributeError if name.startswith("_") else StartupError)(OWN_MASK)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise StartupError(OWN_MASK)


@dataclass(frozen=True)
class SkeletonTensor:
    """Describes a parameter or a saved buffer. If it is tied, it has several names."""

    names: list[str]
    shape: torch.Size
    dtype: torch.dtype
    is_flipped: bool

    @property
    def kind(self) -> str:
        """Its name without numbers, which the like tensors of all layers share."""
        return re.sub(r"\d+", "", self.names[0])


class Skeleton:
    """A transformers model whose parameters have shapes and no values."""

    def __init__(self, config: Any, trust_remote_code: bool) -> None:
        # Not under torch.device("meta"), which would lose computed buffers such as a rope's.
        with nn.modules.module.register_module_parameter_registration_hook(_without_values):
            self.model = transformers.AutoModelForCausalLM.from_config(
                deepcopy(config),
                dtype=torch.float32,
                attn_implementation="eager",
                experts_implementation="eager",
                trust_remote_code=trust_remote_code,
            ).eval()
        tensors: dict[int, SkeletonTensor] = {}
        for name, values in self.model.state_dict(keep_vars=True).items():
            owner = self.model.get_submodule(name.rpartition(".")[0])
            is_flipped = isinstance(owner, transformers.Conv1D) or (
                values.dim() == 3 and getattr(owner, "is_transposed", False)
            )
            tensor = tensors.setdefault(
                id(values), SkeletonTensor([], values.shape, values.dtype, is_flipped)
            )
            tensor.names.append(name)
        self.tensors = list(tensors.values())

    def put(self, name: str, value: object) -> None:
        """Sets a tensor without copying it, so that a live update reaches the module."""
        path, _, attribute = name.rpartition(".")
        module = self.model.get_submodule(path)
        for held in (module._parameters, module._buffers, vars(module)):
            held.pop(attribute, None)
        (module._parameters if isinstance(value, Tensor) else vars(module))[attribute] = value

    @contextmanager
    def attending(self, attend: Attend, implementation: str = HOOKED) -> Iterator[None]:
        """Sends the model's attention calls to `attend`. Outside this, attention is eager."""
        token = _attend.set(attend)
        self.model.config._attn_implementation = implementation
        try:
            yield
        finally:
            self.model.config._attn_implementation = "eager"
            _attend.reset(token)


def register_hooks() -> None:
    for name in (HOOKED, PROBED):
        transformers.AttentionInterface.register(name, _hook)
    transformers.AttentionMaskInterface.register(
        PROBED, lambda mask_function, **_: MaskRule(mask_function)
    )


def _hook(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> tuple[Tensor, None]:
    return _attend.get()(module, query, key, value, attention_mask, options), None


def _without_values(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), False)
