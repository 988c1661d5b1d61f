"""Chunks sized by predicted time, on a simulated machine."""

import random

import pytest

from nereid.engine.budget import LEAST_WORK, PrefillBudget
from nereid.engine.pages import PagePool
from nereid.engine.scheduler import Scheduler
from nereid.engine.sequence import Sequence
from support.logits import make_engine
from support.models import random_ids

ATTENTION_COST_POSITION = 3000


class Machine:
    """It is slower than it was at start-up, and its attention is dearer than the engine thinks."""

    def __init__(self, row_seconds):
        self.row_seconds, self.noise = row_seconds, random.Random(0)
        self.scheduler = Scheduler(
            PagePool(9000), 16, 64, attention_cost_position=ATTENTION_COST_POSITION
        )
        self.budget = PrefillBudget(1024, lambda rows: row_seconds * (8 + rows), LEAST_WORK)

    def step(self):
        scheduler, budget = self.scheduler, self.budget
        step = scheduler.schedule(budget.tokens, budget.work(scheduler.streams))
        rows = sum(len(s.tokens) * (1 + s.cached / 2200) for s in step.values())
        seconds = 1.4 * self.row_seconds * (8 + rows) * self.noise.uniform(0.9, 1.1)
        chunks = [segment for segment in step.values() if len(segment.tokens) > 1]
        work = sum(len(chunk.tokens) * scheduler.work_of(chunk.cached) for chunk in chunks)
        budget.record(len(step) - len(chunks), work, seconds)
        for sequence in step:
            if sequence.computed == len(sequence.tokens):
                sequence.tokens.append(1)
        return seconds

    def prefill(self, tokens):
        self.scheduler.add(prompt := Sequence(list(tokens)))
        times = []
        while prompt.computed < len(tokens):
            times.append(self.step())
        self.scheduler.remove(prompt)
        return times


@pytest.mark.parametrize("row_seconds", [0.0006, 0.002, 0.1])
def test_a_long_prompt_and_sixteen_streams_share_the_time(row_seconds):
    machine = Machine(row_seconds)
    alone = sum(machine.prefill(random_ids(4000)))
    for seed in range(16):
        machine.scheduler.add(Sequence(random_ids(32, seed + 1)))
    usual = [machine.step() for _ in range(80)][-1]
    beside = machine.prefill(long := random_ids(4000, 99))
    assert max(beside) < 3 * usual
    assert sum(beside) < 3 * alone
    # The very first chunk of this one is deep in a cached prompt.
    assert max(machine.prefill(long + random_ids(500))) < 3 * usual


def test_a_prompt_alone_takes_steps_of_a_quarter_second():
    times = Machine(0.0006).prefill(random_ids(8000))
    assert times[10:-1] == pytest.approx([0.25] * (len(times) - 11), rel=0.2)


def test_a_layers_products_are_its_matrices_values(tiny):
    matrices = [each for each in tiny[1].model.layers[0].parameters() if each.dim() == 2]
    spec = make_engine(tiny[0]).runner._decoder.spec
    assert spec.products == 2 * sum(matrix.numel() for matrix in matrices)
