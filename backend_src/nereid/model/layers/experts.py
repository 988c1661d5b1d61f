"""A mixture of experts: a router sends each token to a few of many MLPs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from nereid.errors import StartupError
from nereid.model.cut import Cut
from nereid.model.layers.base import Sublayer, SublayerSpec
from nereid.model.layers.mlp import Mlp, MlpSpec
from nereid.model.module_loader import ModuleLoader
from nereid.model.weights.source import MatrixSource
from nereid.ops.interface import Activation, Experts, Matrix, Norm, Ops, Routing


class ExpertRouter(NamedTuple):
    matrix: Matrix
    norm: Norm | None
    shared_gate: Matrix | None


@dataclass(frozen=True)
class MixtureOfExperts(Sublayer):
    router: ExpertRouter
    norm: Norm | None  # of the experts' input, where the router has a norm of its own
    latent: tuple[Matrix, Matrix] | None  # into the experts' narrower space, and out of it
    experts: Experts
    shared: Mlp | None

    def project(self, ops: Ops, x: Tensor, total: Tensor | None) -> Tensor:
        router = self.router
        if self.shared:
            gates = ops.linear(x, router.shared_gate) if router.shared_gate else None
            total = self.shared.project(ops, x, total, gates)
        logits = ops.linear(ops.norm(x, router.norm) if router.norm else x, router.matrix)
        x = ops.norm(x, self.norm) if self.norm else x
        if not self.latent:
            return ops.experts(x, logits, self.experts, total)
        into, out_of = self.latent
        return ops.linear(ops.experts(ops.linear(x, into), logits, self.experts), out_of, total)


@dataclass(frozen=True)
class ExpertsSpec(SublayerSpec):
    count: int
    size: int  # of each expert's MLP
    routing: Routing
    activation: Activation
    shared: MlpSpec | None = None  # an expert that every token goes through
    biased: bool = False  # the router and the experts have biases
    latent_size: int | None = None  # of the experts' inputs and outputs, if not the hidden size
    latent_bias: bool = False
    # Tensor names. They follow the first of `at` under which the checkpoint has the router.
    at: tuple[str, ...] = ("mlp.",)
    router: str = "gate"
    modules: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")  # two if it has no gate
    fused: tuple[str, str] = ("gate_up_proj", "down_proj")  # tensors that hold every expert
    fused_by_column: bool = False  # they are [inputs, outputs], and gates and ups alternate
    fused_transposed: bool = False  # they may be [inputs, outputs], which their shapes then show
    selection_bias: str | None = None
    expert_scales: str | None = None
    shared_gate: str | None = None
    norms: tuple[str, str] | None = None  # the router's gain, and the experts' norm

    def __post_init__(self) -> None:
        routing = self.routing
        size, rest = divmod(self.count, routing.groups)
        if rest or size < routing.group_top or routing.chosen_groups > routing.groups:
            raise StartupError(
                f"n_group = {routing.groups} and topk_group = {routing.chosen_groups} in its "
                f"config do not suit {self.count} experts"
            )
        if not 0 < (routing.chosen or 0) <= (most := size * routing.chosen_groups):
            raise StartupError(
                f"num_experts_per_tok = {routing.chosen} in its config is not 1 to {most}"
            )

    def products(self, hidden_size: int) -> int:
        each = len(self.modules) * (self.latent_size or hidden_size) * self.size
        latent = 2 * hidden_size * (self.latent_size or 0)
        shared = self.shared.products(hidden_size) if self.shared else 0
        return self.routing.chosen * each + latent + shared

    def build(self, loader: ModuleLoader, at: str) -> MixtureOfExperts:
        found = (at + each for each in self.at if f"{at}{each}{self.router}.weight" in loader)
        key = at + self.at[0]
        shared = self.shared.build(loader, at) if self.shared else None
        at, hidden, inner = next(found, key), loader.hidden_size, loader.columns(self.size)
        router = self._router(loader, at, key)
        width, latent = self.latent_size or hidden, None
        if self.latent_size:
            latent = (
                loader.linear(at, ("fc1_latent_proj",), [width], hidden, self.latent_bias),
                # As a cut, because each rank projects only its part of the experts' sum.
                loader.linear(at, ("fc2_latent_proj",), [hidden], Cut.of(width), self.latent_bias),
            )
        first, second = self.modules[:-1], self.modules[-1:]
        stack = partial(self._stack, loader, f"{at}experts.", f"{key}experts.")
        experts = Experts(
            self._routing(loader, at),
            stack(first, self.fused[0], [inner] * len(first), width),
            self.activation,
            stack(second, self.fused[1], [width], inner),
        )
        norm = loader.norm(at + self.norms[1], hidden) if self.norms else None
        return MixtureOfExperts(router, norm, latent, experts, shared)

    def _router(self, loader: ModuleLoader, at: str, key: str) -> ExpertRouter:
        hidden, norm, gate = loader.hidden_size, None, None
        if self.norms:
            gain = loader.vector(at + self.norms[0], hidden, lambda x: x * hidden**-0.5, False)
            norm = Norm(gain, None, loader.spec.norm.eps, centered=False)
        if self.shared_gate:
            gate = loader.linear(at, (self.shared_gate,), [1], hidden)
        key += self.router
        matrix = loader.linear(at, (self.router,), [self.count], hidden, self.biased, key=key)
        return ExpertRouter(matrix, norm, gate)

    def _routing(self, loader: ModuleLoader, at: str) -> Routing:
        bias, scales = (
            loader.vector(at + name, self.count) if name else None
            for name in (self.selection_bias, self.expert_scales)
        )
        return replace(self.routing, bias=bias, expert_scales=scales)

    def _stack(
        self,
        loader: ModuleLoader,
        at: str,
        key: str,
        modules: tuple[str, ...],
        fused: str,
        outputs: Sequence[int | Cut],
        inputs: int | Cut,
    ) -> Matrix:
        """One matrix of every expert, from each one's modules or from one fused tensor."""
        experts, biased = range(self.count), self.biased
        if at + fused not in loader:
            names = tuple(at + module for module in modules)
            each = (tuple(f"{at}{index}.{module}" for module in modules) for index in experts)
            parts = [loader.stacked(own, outputs, inputs, biased) for own in each]
            stack = [source for source, _ in parts]

            def bias() -> Tensor:
                return torch.cat([read() for _, read in parts])

        else:
            names, cuts = (at + fused,), list(map(Cut.of, outputs))
            rows, (width, (columns,)) = Cut.end_to_end(cuts), Cut.of(inputs)
            if self.fused_by_column:
                order = [len(cuts) * row + n for n, cut in enumerate(cuts) for row in cut.indices]
                stored = loader.claim(at + fused, self.count, width, rows.size)
                stack = [
                    MatrixSource.of_columns(stored, index, order, columns) for index in experts
                ]
            else:
                order, shape = rows.indices, (self.count, rows.size, width)
                turned = self.fused_transposed and loader.weights.shape(at + fused) != shape
                stored = loader.claim(at + fused, *(shape[0], *shape[:0:-1]) if turned else shape)
                stack = [
                    MatrixSource.stack(
                        [MatrixSource.of(stored, own, columns, turned, index) for own in rows.kept]
                    )
                    for index in experts
                ]
            biases = loader.claim(f"{at}{fused}_bias", self.count, rows.size) if biased else None

            def bias() -> Tensor:
                assert biases
                return biases.read()[:, order].flatten()

        has_bias = biased and loader.adds_bias(inputs)
        return loader.placer.matrix(names, stack, bias if has_bias else None, key + fused)
