"""Loads a checkpoint's tensors into a skeleton, through a placer."""

import re
from functools import partial

import torch
from torch import Tensor

from nereid.errors import StartupError
from nereid.model.transformers_fallback.skeleton import Skeleton, SkeletonTensor
from nereid.model.transformers_fallback.weight_proxy import LoadedMatrices, WeightProxy
from nereid.model.weights.plan import Placer
from nereid.model.weights.source import MatrixSource
from nereid.model.weights.stored import Weights
from nereid.ops.quantized import as_floats

# Of transformers' conversions, those that join each expert's modules into one parameter.
STACKINGS = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])
EXPERT = re.compile(r"(.*\.)\d+(\..*)")


class SkeletonLoader:
    def __init__(self, skeleton: Skeleton, weights: Weights, placer: Placer) -> None:
        self._skeleton, self._weights, self._placer = skeleton, weights, placer
        self._keys: dict[str, str] = {}  # the checkpoint's name for a parameter
        self._stacks: dict[str, list[str]] = {}  # the names of an expert's parts, with {} for it
        self._match_names()

    def fill(self, placed: set[str]) -> LoadedMatrices:
        """Tensors of the `placed` kinds become matrices, and the rest float32 constants."""
        matrices = LoadedMatrices(self._placer.ops)
        for tensor in self._skeleton.tensors:
            held = [name for name in tensor.names if name in self._keys or name in self._stacks]
            first, *others = held or tensor.names[:1]
            if tensor.kind in placed:
                values = self._proxies(tensor, first, others, matrices)
            else:
                values = {name: self._constant(tensor, name) for name in [first, *others]}
            for name in tensor.names:
                self._skeleton.put(name, values.get(name, values[first]))
        unused = self._skeleton.model._keys_to_ignore_on_load_unexpected or ()
        for key in self._weights:
            if any(re.search(pattern, key) for pattern in unused):
                self._weights.claim(key, *self._weights.shape(key))
        self._weights.check_all_taken()
        for name, buffer in list(self._skeleton.model.named_buffers(remove_duplicate=False)):
            path, _, attribute = name.rpartition(".")
            setattr(
                self._skeleton.model.get_submodule(path), attribute, buffer.to(matrices.ops.device)
            )
        return matrices

    def _match_names(self) -> None:
        # Imported here because transformers 4 lacks them.
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        model = self._skeleton.model
        rules = get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        known = {name: True for tensor in self._skeleton.tensors for name in tensor.names}
        for key in self._weights:
            name, pattern = loading.rename_source_key(
                key, renamings, converters, model.base_model_prefix, known
            )
            if name not in known or pattern is None:
                self._keys.setdefault(name if name in known else key, key)
                continue
            rule = next(rule for rule in converters if pattern in rule.source_patterns)
            steps = [(type(step).__name__, getattr(step, "dim", None)) for step in rule.operations]
            if steps not in STACKINGS or not EXPERT.fullmatch(key):
                raise StartupError(f"{key} needs a conversion that only transformers' loader has")
            parts = self._stacks.setdefault(name, [name] * len(rule.source_patterns))
            parts[rule.source_patterns.index(pattern)] = EXPERT.sub(r"\1{}\2", key)

    def _proxies(
        self, tensor: SkeletonTensor, first: str, others: list[str], matrices: LoadedMatrices
    ) -> dict[str, object]:
        sources = {name: self._sources(tensor, name) for name in [first, *others]}
        for name in tensor.names:
            own = sources[name][0] if name in sources else None
            if name != first and self._placer.can_share(_module(name), own, sources[first][0]):
                sources.pop(name, None)
            else:
                sources.setdefault(name, sources[first])
        for name, stack in sources.items():
            modules: list[tuple[str, ...]] = [(_module(name),)]
            if len(tensor.shape) == 3:
                parts = self._stacks.get(name, [name + ".{}"])
                modules = [tuple(_module(p.format(n)) for p in parts) for n in range(len(stack))]
            matrices.by_name[name] = [
                self._placer.matrix(own, [source], key=_module(name) + f".{n}" * bool(stack[1:]))
                for n, (own, source) in enumerate(zip(modules, stack, strict=True))
            ]
        return {
            name: WeightProxy(name, tensor.shape, tensor.is_flipped, matrices) for name in sources
        }

    def _constant(self, tensor: SkeletonTensor, name: str) -> object:
        if name in self._stacks:
            return self._placer.constant(
                name, partial(_whole, self._sources(tensor, name), tensor), True
            )
        stored = self._weights.claim(self._keys.get(name, name), *tensor.shape)
        if not tensor.dtype.is_floating_point:
            raise StartupError(f"{stored.title} is not of floats")
        return self._placer.constant(name, stored.read, exact=True)

    def _sources(self, tensor: SkeletonTensor, name: str) -> list[MatrixSource]:
        if parts := self._stacks.get(name):
            count, rows, columns = tensor.shape
            if tensor.is_flipped and parts[1:]:
                raise StartupError(f"{name} needs a conversion that only transformers' loader has")
            claims = (
                [self._weights.claim(p.format(n), rows // len(parts), columns) for p in parts]
                for n in range(count)
            )
            return [
                MatrixSource.stack(
                    [MatrixSource.of(each, transposed=tensor.is_flipped) for each in own]
                )
                for own in claims
            ]
        key = self._keys.get(name, name)
        if tensor.is_flipped and self._weights.peek(key).is_upright:
            return [MatrixSource.of(self._weights.claim(key, *reversed(tensor.shape)))]
        stored = self._weights.claim(key, *tensor.shape)
        experts = range(tensor.shape[0]) if len(tensor.shape) == 3 else [None]
        return [
            MatrixSource.of(stored, transposed=tensor.is_flipped, expert=each) for each in experts
        ]


def _module(name: str) -> str:
    return name.removesuffix(".weight")


def _whole(stack: list[MatrixSource], tensor: SkeletonTensor) -> Tensor:
    values = torch.stack([as_floats(source.rows(0, source.outputs)) for source in stack])
    return values.mT if tensor.is_flipped else values
