"""A smaller model with the same tokenizer. It has its own scheduler, pages and prefix cache."""

from nereid.engine.pages import PagePool
from nereid.engine.runners.base import Runner
from nereid.engine.scheduler import Scheduler
from nereid.engine.search.branch import Branch
from nereid.engine.sequence import Segment, Sequence, chain_state_slots
from nereid.engine.speculation.drafter import DraftRequest, Guesses, LevelDrafter, Pick, likeliest
from nereid.model.spec import DecoderSpec
from nereid.ops.interface import PAGE_SIZE
from nereid.options import MAX_DRAFT_LENGTH

# A long prompt is read over several steps, in which it gets no draft.
CATCH_UP_TOKENS = 256


class DraftSequence(Sequence):
    """A branch as the drafter has read it."""

    def __init__(self, salt: str) -> None:
        super().__init__([], salt=salt)
        self.drafted: list[int] = []  # guesses whose keys and values follow the tokens'


class DraftModel(LevelDrafter):
    runner: Runner
    name = "draft"
    default_nodes = 4
    width = 1
    levels = MAX_DRAFT_LENGTH

    def __init__(self, runner: Runner, spec: DecoderSpec, target_vocab_size: int) -> None:
        self.runner, self._spec, self._target_vocab_size = runner, spec, target_vocab_size
        pool = PagePool(runner.page_count)
        self._scheduler = Scheduler[DraftSequence](
            pool,
            PAGE_SIZE,
            runner.page_count,
            windows=runner.windows,
            state_count=runner.state_count,
        )
        self._longest = min(spec.context_length, runner.longest(1 + CATCH_UP_TOKENS))
        self._sequences: dict[Branch, DraftSequence] = {}

    def propose(self, asks: list[DraftRequest]) -> None:
        for sequence in self._sequences.values():
            sequence.paused = True
        asks = [a for a in asks if len(a.branch.tokens) + min(a.nodes, a.depth) <= self._longest]
        sequences = {ask: self._follow(ask.branch) for ask in asks}
        step = self._scheduler.schedule(CATCH_UP_TOKENS)
        ready = [sequence for sequence, segment in step.items() if segment.output_rows]
        first = dict(zip(ready, self._guess(list(step.values())), strict=True))

        def expand(level: int, picks: list[Pick]) -> list[Guesses]:
            if not level:
                return [first[sequences[ask]] for ask, _ in picks]
            segments = []
            for ask, node in picks:
                sequences[ask].drafted.append(ask.tree.tokens[node])
                segments.append(self._last_guess(sequences[ask]))
            return self._guess(segments)

        self.grow(
            [
                ask
                for ask, sequence in sequences.items()
                if sequence in first
                and self._scheduler.reserve(sequence, min(ask.nodes, ask.depth))
            ],
            expand,
        )

    def forget(self, branch: Branch) -> None:
        if sequence := self._sequences.pop(branch, None):
            self._scheduler.remove(sequence)

    def start_over(self) -> None:
        self._scheduler.start_over()

    def _follow(self, branch: Branch) -> DraftSequence:
        if branch not in self._sequences:
            self._sequences[branch] = DraftSequence(branch.salt)
            self._scheduler.add(self._sequences[branch])
        sequence = self._sequences[branch]
        known, last_id = len(sequence.tokens), self._spec.vocab_size - 1
        # Two models may pad one tokenizer's vocabulary to different sizes.
        sequence.tokens += [min(token, last_id) for token in branch.tokens[known:]]
        if sequence.computed == known > 0:
            pairs = zip(sequence.drafted, sequence.tokens[known:-1], strict=False)
            right = [guess == token for guess, token in pairs]
            # No recurrent state was kept after a guess, so even right ones are read again.
            kept = 0 if self.runner.state_count else [*right, False].index(False)
            self._scheduler.settle(sequence, list(range(kept)))
        sequence.drafted, sequence.paused = [], False
        return sequence

    def _last_guess(self, sequence: DraftSequence) -> Segment:
        (pages, *more), drafted = sequence.tables, sequence.drafted
        if not self.runner.state_count:
            cached = sequence.computed + len(drafted) - 1
            return Segment(pages, cached, drafted[-1:], 1, more_pages=more)
        # All the guesses so far, from the state before them, which stays as it is.
        slots = chain_state_slots(len(drafted), sequence.state)
        return Segment(
            pages, sequence.computed, list(drafted), 1, more_pages=more, state_slots=slots
        )

    def _guess(self, segments: list[Segment]) -> list[Guesses]:
        if not segments:
            return []
        self.runner.submit(segments)
        logits = self.runner.logits(range(sum(segment.output_rows for segment in segments)))
        return [likeliest(row[: self._target_vocab_size], count=1) for row in logits]
