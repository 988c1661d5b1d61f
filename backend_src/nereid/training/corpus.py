"""The model's own replies, with the states that it had while it wrote them."""

import itertools
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm

from nereid.engine.core import Engine
from nereid.engine.outputs import Output
from nereid.engine.search.branch import Branch
from nereid.engine.speculation.drafter import DraftRequest, LevelDrafter, StepOutcome
from nereid.errors import NereidError
from nereid.options import Options

REPLY_TOKENS = 160
AT_ONCE = 48
# This is random enough that a prompt which comes round again gets a new reply.
TEMPERATURE = 0.5


@dataclass(frozen=True)
class Transcript:
    """A prompt and its reply."""

    tokens: list[int]
    prompt_length: int
    states: Tensor  # for each token but the last: the final state, then the taps', side by side


class StateRecorder(LevelDrafter):
    """A drafter that proposes nothing, and keeps the model's states for training."""

    name = "draft"
    context = sys.maxsize

    def __init__(self, taps: tuple[int, ...]) -> None:
        self.taps = taps
        self.texts: list[Transcript] = []
        self._states: dict[Branch, list[Tensor]] = defaultdict(list)

    def propose(self, asks: list[DraftRequest]) -> None:
        pass

    def observe(self, branch: Branch, outcome: StepOutcome) -> None:
        states = torch.cat([each[outcome.rows] for each in outcome.states], dim=1)
        self._states[branch].append(states.to("cpu", torch.bfloat16))

    def forget(self, branch: Branch) -> None:
        states = self._states.pop(branch, [])
        if branch.generated > 1:
            self.texts.append(
                Transcript(branch.tokens, len(branch.request.prompt), torch.cat(states))
            )


def write_corpus(engine: Engine, prompts: list[list[int]], tokens: int) -> None:
    requests = (
        (prompt, Options(max_tokens=REPLY_TOKENS, temperature=TEMPERATURE, seed=seed, beam_width=1))
        for seed, prompt in enumerate(itertools.cycle(prompts))
    )
    with tqdm(desc="Writing text", total=tokens, unit="token") as progress:
        generated = 0
        for output in run_all(engine, requests):
            progress.update(len(output.ids))
            if (generated := generated + len(output.ids)) >= tokens:
                return


def run_all(engine: Engine, requests: Iterable[tuple[list[int], Options]]) -> Iterator[Output]:
    waiting, running = enumerate(requests), set[str]()
    try:
        while True:
            for number, request in itertools.islice(waiting, AT_ONCE - len(running)):
                engine.submit(str(number), *request)
                running.add(str(number))
            if not running:
                return
            for output in engine.step():
                if output.error:
                    raise NereidError(output.error)
                if output.is_last:
                    running.remove(output.request_id)
                yield output
    finally:
        for request_id in sorted(running):
            engine.cancel(request_id)


def commonest_tokens(texts: list[Transcript], most: int) -> list[int]:
    counts = Counter(token for text in texts for token in text.tokens[text.prompt_length :])
    return sorted(token for token, _ in counts.most_common(most))
