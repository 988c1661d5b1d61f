"""Gives each of a skeleton's slots the checkpoint's tensor for it, through a placer."""

import re
from functools import partial

import torch
from torch import Tensor

from nereid.errors import StartupError
from nereid.model.adapter.operands import Operand, Products
from nereid.model.adapter.skeleton import Skeleton, Slot
from nereid.model.weights.plan import Placer
from nereid.model.weights.source import Source, Weights
from nereid.ops.quantized import as_floats

# Of transformers' conversions, those that join each expert's modules into one parameter.
STACKINGS = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])
EXPERT = re.compile(r"(.*\.)\d+(\..*)")


class Filling:
    def __init__(self, skeleton: Skeleton, weights: Weights, placer: Placer) -> None:
        self._skeleton, self._weights, self._placer = skeleton, weights, placer
        self._keys: dict[str, str] = {}  # the checkpoint's name for a parameter
        self._stacks: dict[str, list[str]] = {}  # or those of an expert's parts, with {} for it
        self._match_names()

    def fill(self, placed: set[str]) -> Products:
        products = Products(self._placer.ops)
        for slot in self._skeleton.slots:
            held = [name for name in slot.names if name in self._keys or name in self._stacks]
            first, *others = held or slot.names[:1]
            if slot.kind in placed:
                values = self._operands(slot, first, others, products)
            else:
                values = {name: self._constant(slot, name) for name in [first, *others]}
            for name in slot.names:
                self._skeleton.put(name, values.get(name, values[first]))
        unused = self._skeleton.model._keys_to_ignore_on_load_unexpected or ()
        for key in self._weights:
            if any(re.search(pattern, key) for pattern in unused):
                self._weights.claim(key, *self._weights.shape(key))
        self._weights.check_all_taken()
        for name, buffer in list(self._skeleton.model.named_buffers(remove_duplicate=False)):
            path, _, attribute = name.rpartition(".")
            setattr(
                self._skeleton.model.get_submodule(path), attribute, buffer.to(products.ops.device)
            )
        return products

    def _match_names(self) -> None:
        # Imported here because transformers 4 lacks them.
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        model = self._skeleton.model
        rules = get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        known = {name: True for slot in self._skeleton.slots for name in slot.names}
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

    def _operands(
        self, slot: Slot, first: str, others: list[str], products: Products
    ) -> dict[str, object]:
        sources = {name: self._sources(slot, name) for name in [first, *others]}
        for name in slot.names:
            own = sources[name][0] if name in sources else None
            if name != first and self._placer.can_share(_module(name), own, sources[first][0]):
                sources.pop(name, None)
            else:
                sources.setdefault(name, sources[first])
        for name, stack in sources.items():
            modules: list[tuple[str, ...]] = [(_module(name),)]
            if len(slot.shape) == 3:
                parts = self._stacks.get(name, [name + ".{}"])
                modules = [tuple(_module(p.format(n)) for p in parts) for n in range(len(stack))]
            products.matrices[name] = [
                self._placer.matrix(own, [source], key=_module(name) + f".{n}" * bool(stack[1:]))
                for n, (own, source) in enumerate(zip(modules, stack, strict=True))
            ]
        return {name: Operand(name, slot.shape, slot.is_flipped, products) for name in sources}

    def _constant(self, slot: Slot, name: str) -> object:
        if name in self._stacks:
            return self._placer.constant(
                name, partial(_whole, self._sources(slot, name), slot), True
            )
        stored = self._weights.claim(self._keys.get(name, name), *slot.shape)
        if not slot.dtype.is_floating_point:
            raise StartupError(f"{stored.key} in {stored.path.name} is not of floats")
        return self._placer.constant(name, stored.read, exact=True)

    def _sources(self, slot: Slot, name: str) -> list[Source]:
        if parts := self._stacks.get(name):
            count, rows, columns = slot.shape
            if slot.is_flipped and parts[1:]:
                raise StartupError(f"{name} needs a conversion that only transformers' loader has")
            claims = (
                [self._weights.claim(p.format(n), rows // len(parts), columns) for p in parts]
                for n in range(count)
            )
            return [
                Source.stack([Source.of(each, transposed=slot.is_flipped) for each in own])
                for own in claims
            ]
        key = self._keys.get(name, name)
        if slot.is_flipped and self._weights.peek(key).is_upright:
            return [Source.of(self._weights.claim(key, *reversed(slot.shape)))]
        stored = self._weights.claim(key, *slot.shape)
        experts = range(slot.shape[0]) if len(slot.shape) == 3 else [None]
        return [Source.of(stored, transposed=slot.is_flipped, expert=each) for each in experts]


def _module(name: str) -> str:
    return name.removesuffix(".weight")


def _whole(stack: list[Source], slot: Slot) -> Tensor:
    values = torch.stack([as_floats(source.rows(0, source.outputs)) for source in stack])
    return values.mT if slot.is_flipped else values
