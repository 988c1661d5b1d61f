"""Gets each branch its draft, from the drafter that its request names."""

from collections import defaultdict
from collections.abc import Callable

from nereid.engine.search.branch import Branch
from nereid.engine.sequence import Segment
from nereid.engine.speculation import auto
from nereid.engine.speculation.cost import StepCost
from nereid.engine.speculation.drafter import Drafter, DraftRequest, LevelDrafter, StepOutcome
from nereid.engine.speculation.jacobi import Jacobi
from nereid.engine.speculation.lookahead import Lookahead
from nereid.engine.speculation.ngram import Ngram
from nereid.engine.tree import DraftTree
from nereid.options import MAX_DRAFT_LENGTH, MAX_DRAFT_ROWS

# The host checks a guided draft, on logits that a device must send it while every sequence waits.
# So there `auto` makes one only in a batch of up to this many.
GUIDED_DRAFTS_BATCH = 4


class Speculator:
    def __init__(self, cost: StepCost, network: LevelDrafter | None, device_draws: bool) -> None:
        self._network, self._device_draws = network, device_draws
        self._runner = network.runner if network else None
        given = [network] if network else []
        self._drafters = {each.name: each for each in [Ngram(), Jacobi(), Lookahead(), *given]}
        # For each value of a request's `speculation`, the drafters that observe its steps.
        self._observers: dict[str, list[Drafter]] = {"off": [], "auto": [*given]}
        self._observers |= {name: [drafter] for name, drafter in self._drafters.items()}
        self._reading_logits = {
            name for name, own in self._observers.items() if any(x.reads_logits for x in own)
        }
        self.auto = auto.AutoSpeculation(cost, self._drafters["ngram"], network)

    @property
    def names(self) -> list[str]:
        return list(self._observers)

    @property
    def late_shapes(self) -> int:
        return self._runner.shape_stats.late_shapes if self._runner else 0

    def admit(self, root: Branch) -> None:
        for drafter in self._observers[root.request.speculation]:
            root.outputs_every_row |= drafter.reads_every_row
            if drafter.context:
                first = max(0, len(root.tokens) - drafter.context)
                root.outputs_from = min(root.outputs_from, first)
                # Better guesses would not make up for computing a cached prompt again.
                root.needs_all_outputs |= root.request.speculation != "auto"

    def propose(
        self, step: dict[Branch, Segment], room: Callable[[Segment], int]
    ) -> dict[Branch, DraftTree]:
        """The step's drafts. `room` gives the most nodes that a segment can take."""
        if self._network:
            self._network.before_step(list(step.values()))
        drafts: dict[Branch, DraftTree] = {}
        asks: dict[str, list[DraftRequest]] = defaultdict(list)
        for branch, segment in step.items():
            if branch.tokens[-1] < 0:  # the step is running ahead
                continue
            request, depth = branch.request, branch.room
            if branch.computed < len(branch.tokens) or branch.batch_slots > 1 or depth < 1:
                continue
            most = min(room(segment), max(1, MAX_DRAFT_ROWS // len(step)))
            if not most:
                continue
            length = request.options.draft_length
            if supplied := branch.supplied_draft():
                drafts[branch] = DraftTree()
                drafts[branch].add_chain(supplied[: min(length or MAX_DRAFT_LENGTH, most, depth)])
            elif request.speculation != "off":
                drafter = self._drafters.get(request.speculation)
                length = length or (drafter.default_nodes if drafter else auto.NODES)
                asks[request.speculation].append(DraftRequest(branch, min(length, most), depth))
        adaptive = asks.pop("auto", [])
        if self._device_draws and len(step) > GUIDED_DRAFTS_BATCH:
            adaptive = [ask for ask in adaptive if not ask.branch.constraint]
        for name, own in asks.items():
            self._drafters[name].propose(own)
            drafts |= {ask.branch: ask.tree.best(ask.nodes) for ask in own}
        # A large batch nearly always has some draft, and then would never run ahead again.
        if self._device_draws and len(step) > auto.SAMPLED and not (drafts or self._network):
            should_draft = self.auto.should_draft([ask.branch for ask in adaptive], len(step))
            adaptive = adaptive if should_draft else []
        if adaptive:
            rows = sum(len(segment.tokens) for segment in step.values())
            drafts |= self.auto.propose(adaptive, rows + sum(map(len, drafts.values())))
        return drafts

    def reads_logits(self, branch: Branch) -> bool:
        return branch.request.speculation in self._reading_logits

    def can_skip_drafts(self, branches: list[Branch]) -> bool:
        """Whether the next step may start without drafts, before these branches' new tokens."""
        for branch in branches:
            request = branch.request
            if self._observers[request.speculation] or (
                request.supplied_draft and branch.supplied_draft()
            ):
                return False
        adaptive = [branch for branch in branches if branch.request.speculation == "auto"]
        if len(branches) > GUIDED_DRAFTS_BATCH:
            adaptive = [branch for branch in adaptive if not branch.constraint]
        return not self.auto.should_draft(adaptive, len(branches))

    def is_watching(self, branch: Branch) -> bool:
        """Whether `observe` has any use for the branch's last step."""
        return branch in self.auto.unscored or bool(self._observers[branch.request.speculation])

    def observe(self, branch: Branch, outcome: StepOutcome) -> None:
        for drafter in self._observers[branch.request.speculation]:
            drafter.observe(branch, outcome)
        self.auto.observe(branch)

    def after_step(self) -> None:
        if self._network:
            self._network.after_step()

    def forget(self, branch: Branch) -> None:
        for drafter in self._drafters.values():
            drafter.forget(branch)
        self.auto.forget(branch)

    def start_over(self) -> None:
        for drafter in self._drafters.values():
            drafter.start_over()
