"""One request in the engine: its branches, and what it reports. A subclass is a way to search."""

import time
from collections.abc import Sequence

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from nereid.engine.outputs import Alternatives, Details, Output
from nereid.engine.scheduler import Scheduler
from nereid.engine.search.branch import Branch, TokenChoice
from nereid.engine.search.draws import Draw, Drawn
from nereid.engine.search.rows import Row, log_softmax, ranked
from nereid.engine.tree import DraftTree
from nereid.errors import InvalidRequest, NereidError
from nereid.ops.cutoffs import NOT_FINITE


class Generation:
    def __init__(self, root: Branch, scheduler: Scheduler[Branch]) -> None:
        self.request_id, self.request = root.request_id, root.request
        self.branches = [root]
        self.details = Details(used_seed=self.request.seed)
        self._scheduler = scheduler
        self._cached_tokens = 0
        self._prompt_log_probs: list[float] | None = None
        self._prompt_alternatives: list[Alternatives] = []
        if self.request.options.return_prompt_log_probs:
            self._prompt_log_probs, root.outputs_from, root.needs_all_outputs = [], 0, True
        root.batch_slots = max(self.request.beam_width, self.request.options.num_return_sequences)
        root.paused = root.constraint is not None or self.request.lora is not None
        scheduler.add(root)

    def advance(self, branch: Branch, logits: Sequence[Row], draft: DraftTree) -> list[Output]:
        """Chooses tokens from a row of logits for the last token, and one for each draft node."""
        raise NotImplementedError

    def pool(self, branch: Branch, states: NDArray[np.float32], is_last: bool) -> list[Output]:
        """Takes a chunk's hidden states. An embedding gets this call in place of `advance`."""
        raise NotImplementedError

    def draws(self, branch: Branch, first_row: int, draft: DraftTree) -> list[Draw] | None:
        """What a device needs to sample the branch's rows, or None if the host must do it."""
        return None

    def take(self, branch: Branch, drawn: Sequence[Drawn], draft: DraftTree) -> list[Output]:
        """Like `advance`, but takes the tokens that a device chose for `draws`."""
        raise NotImplementedError

    def wake(self) -> None:
        """Lets branches run whose grammar has caught up, and whose adapter has a slot."""
        for branch in self.branches:
            branch.paused = not branch.is_ready

    def note_scheduled(self, branch: Branch) -> bool:
        """Notes that a branch is in a step. Gives True if it is the request's first step."""
        if is_first := not self.details.queue_ms:
            self.details.queue_ms = self._elapsed_ms()
            self._cached_tokens = branch.cached_tokens or 0
        return is_first

    @property
    def scores_prompt(self) -> bool:
        """Whether log probabilities of the prompt are still wanted."""
        scored = self._prompt_log_probs
        return scored is not None and len(scored) + 1 < len(self.request.prompt)

    def unscored_prompt(self) -> list[int]:
        return self.request.prompt[len(self._prompt_log_probs or ()) + 1 :]

    def score_prompt(self, logits: Sequence[Row]) -> None:
        assert self._prompt_log_probs is not None
        for row, token in zip(logits, self.unscored_prompt(), strict=False):
            log_probs = log_softmax(row)
            self._prompt_log_probs.append(float(log_probs[token]))
            if self.request.options.num_top_log_probs:
                self._prompt_alternatives.append(self._likeliest(log_probs))

    def report(self, outputs: list[Output]) -> None:
        """Adds the whole request's figures to its first and last outputs."""
        for output in outputs:
            output.cached_tokens = self._cached_tokens
        if outputs and not self.details.first_token_ms:
            self.details.first_token_ms = self._elapsed_ms()
            outputs[0].prompt_log_probs = self._prompt_log_probs
            outputs[0].prompt_alternatives = self._prompt_alternatives
        if outputs and self.branches[0].has_ended and all(x.has_ended for x in self.branches):
            self.details.total_ms = self._elapsed_ms()
            outputs[-1].details = self.details

    def remove_ended(self) -> None:
        for branch in self.branches:
            if branch.has_ended:
                self._scheduler.remove(branch)
                if branch.constraint:
                    branch.constraint.abandon()
        self.branches = [branch for branch in self.branches if not branch.has_ended]

    def _fork(self, parent: Branch) -> Branch:
        child = parent.fork()
        parent.batch_slots = child.batch_slots = 1
        self._scheduler.fork(parent, child)
        self.branches.append(child)
        return child

    def _with_log_probs(self, choice: TokenChoice, log_probs: Row) -> TokenChoice:
        alternatives = self._likeliest(log_probs)
        return structs.replace(
            choice, log_prob=float(log_probs[choice.token]), alternatives=alternatives
        )

    def _likeliest(self, log_probs: Row) -> Alternatives:
        count = self.request.options.num_top_log_probs
        ids = ranked(log_probs, count).tolist() if count else []
        return [(token, float(log_probs[token])) for token in ids]

    def _output(self, index: int, choices: list[TokenChoice]) -> Output:
        options, last = self.request.options, choices[-1]
        output = Output(self.request_id, index, [choice.token for choice in choices])
        output.held, output.finish_reason = last.held, last.finish_reason
        if options.return_log_probs:
            output.log_probs = [choice.log_prob for choice in choices]
        if options.num_top_log_probs:
            output.alternatives = [choice.alternatives or [] for choice in choices]
        return output

    def _elapsed_ms(self) -> float:
        return 1000 * (time.monotonic() - self.request.received)


def dead_end(logits: Row | Drawn) -> NereidError:
    """The error for a row from which no token could be chosen."""
    if logits.token == NOT_FINITE if isinstance(logits, Drawn) else not np.isfinite(logits).all():
        return NereidError("the model's logits are not finite")
    return InvalidRequest("no token is left: bad_words, min_tokens and the guide rule out all")
