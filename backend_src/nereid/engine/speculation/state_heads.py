"""What Medusa and ReDrafter share: they read one state of the model, through residual blocks."""

from abc import abstractmethod

import torch
from torch import Tensor

from nereid.engine.search.branch import Branch
from nereid.engine.speculation.drafter import DraftRequest, LevelDrafter, StepOutcome
from nereid.model.decoder import Decoder
from nereid.model.weights.stored import Weights
from nereid.ops.interface import Matrix


class StateHeads(LevelDrafter):
    def __init__(self, target: Decoder) -> None:
        self.target, self.ops = target, target.ops
        self._latest: dict[Branch, tuple[int, Tensor]] = {}

    @abstractmethod
    def propose_from(self, asks: list[DraftRequest], states: Tensor) -> None:
        """Grows each tree from the state from which its branch's last token was chosen."""

    def propose(self, asks: list[DraftRequest]) -> None:
        states = {}
        for ask in asks:
            position, state = self._latest.get(ask.branch, (None, None))
            if state is not None and position == len(ask.branch.tokens) - 2:
                states[ask] = state
        if states:
            self.propose_from(list(states), torch.stack(list(states.values())))

    def observe(self, branch: Branch, outcome: StepOutcome) -> None:
        position = outcome.first_position + len(outcome.rows) - 1
        self._latest[branch] = position, outcome.states[0][outcome.rows[-1]].clone()

    def forget(self, branch: Branch) -> None:
        self._latest.pop(branch, None)

    def load(
        self, weights: Weights, module: str, outputs: int, inputs: int, biased: bool = True
    ) -> Matrix:
        weight = weights.take(f"{module}.weight", outputs, inputs)
        return self.ops.matrix(weight, weights.take(f"{module}.bias", outputs) if biased else None)

    def through(self, blocks: list[Matrix], x: Tensor) -> Tensor:
        for block in blocks:
            x = x + self.ops.activate(self.ops.linear(x, block), "silu", gated=False)
        return x
