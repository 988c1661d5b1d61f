"""Chooses each matrix's format and devices, from `--quantize` and the rules."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from nereid.errors import StartupError
from nereid.model.weights.rules import PlacementRule, RulePrecision, layer_of
from nereid.model.weights.source import MatrixSource
from nereid.ops.interface import Ops
from nereid.ops.quantize import format_for
from nereid.ops.quantized import Format

# Routers, position tables and a state's decay: small, and an error in them is not averaged away.
SENSITIVE = re.compile(
    r"(^|\.)(gate(\.wg)?|shared_expert_gate|router(\..*)?|wpe|embed_positions|in_proj_(a|b|ba))$"
)


class Placement(NamedTuple):
    format: Format | None
    prefill: Ops
    decode: Ops

    @property
    def places(self) -> list[Ops]:
        return list(dict.fromkeys([self.prefill, self.decode]))


class PlacementPolicy:
    def __init__(
        self,
        main: Ops,
        precision: RulePrecision | None = None,
        rules: Sequence[PlacementRule] = (),
        ops_on: Callable[[str], Ops] | None = None,
        prefix: str = "",
    ) -> None:
        """`prefix` is what the loader has taken off the checkpoint's names."""
        self._main, self._precision, self._rules, self._prefix = main, precision, rules, prefix
        self._places: dict[PlacementRule, list[Ops]] = {}
        self._used: set[PlacementRule] = set()
        for rule in rules:
            try:
                self._places[rule] = (
                    list(map(ops_on, rule.devices)) if ops_on and rule.devices else []
                )
            except StartupError as cause:
                raise StartupError(f"{rule.title}: {cause}") from None

    def choose(self, modules: tuple[str, ...], stack: list[MatrixSource]) -> Placement:
        first, *others = (self._choose(module, stack) for module in modules)
        if any(other != first for other in others):
            rule = next(r for r in self._rules if len({self._fits(r, m) for m in modules}) > 1)
            raise StartupError(
                f"{rule.title}: {', '.join(modules)} are one matrix, so it must match all or none"
            )
        return first

    def treats_alike(self, one: str, other: str) -> bool:
        """Whether the rules give two modules the same precision and devices."""
        first, second = (
            (rounding and rounding.precision, placing and self._places[placing])
            for rounding, placing in map(self._rules_for, (one, other))
        )
        return first == second

    def check_all_used(self, modules: list[str]) -> None:
        for rule in self._rules:
            for pattern in rule.patterns:
                if not any(self._fits(replace(rule, patterns=(pattern,)), m) for m in modules):
                    kinds = dict.fromkeys(re.sub(r"\.\d+\b", ".*", module) for module in modules)
                    where = " in its layers" if rule.layers else ""
                    raise StartupError(
                        f'{rule.title}: "{pattern}" matches nothing{where}; '
                        f"the matrices are {', '.join(kinds)}"
                    )
            if rule not in self._used:
                raise StartupError(
                    f"{rule.title}: it has no effect, since what it matches is taken by earlier "
                    "rules, or is never rounded"
                )

    def check_together(self, modules: tuple[str, ...], one: Placement, other: Placement) -> None:
        if (one.prefill, one.decode) != (other.prefill, other.decode):
            rule = next(r for r in self._rules if len({self._fits(r, m) for m in modules}) > 1)
            raise StartupError(f"{rule.title}: {' and '.join(modules)} must be on the same device")

    def _fits(self, rule: PlacementRule, module: str) -> bool:
        return rule.matches(module if module == "lm_head" else self._prefix + module)

    def _rules_for(self, module: str) -> tuple[PlacementRule | None, PlacementRule | None]:
        """Gives the rule that decides a module's precision, and the one for its devices."""
        rules = [rule for rule in self._rules if self._fits(rule, module)]
        rounding = next((rule for rule in rules if rule.precision), None)
        return rounding, next((rule for rule in rules if rule.devices), None)

    def _choose(self, module: str, stack: list[MatrixSource]) -> Placement:
        rounding, placing = self._rules_for(module)
        stored, is_table = stack[0].format, layer_of(module) is None
        precision = None if stored else self._precision
        if SENSITIVE.search(module) or (len(stack) > 1 and not is_experts(module)):
            precision = rounding = None
        elif rounding:
            precision = rounding.precision
        elif is_table and precision == "int4":
            precision = "int8"
        self._used |= {rule for rule in (rounding, placing) if rule}
        prefill, decode = self._places[placing] if placing else [self._main] * 2
        if placing and precision == "fp8" and {prefill, decode} != {self._main}:
            raise StartupError(f"{placing.title}: fp8 is only for the main device; set a precision")
        if precision:
            stored = None if precision == "full" else format_for(precision, stack[0].inputs)
        # The head runs apart from the steps, so it has no phase.
        return Placement(stored, decode if is_table else prefill, decode)


def is_experts(module: str) -> bool:
    return ".experts." in module
