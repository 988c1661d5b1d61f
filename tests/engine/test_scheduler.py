"""The scheduler and the page pool, over a fake runner."""

import gc
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nereid.engine.pages import GONE, PagePool, salt_key
from nereid.engine.scheduler import Scheduler
from nereid.engine.sequence import Sequence
from nereid.engine.tables import longest
from nereid.engine.tree import DraftTree
from nereid.ops.state_slots import NO_SLOT, ZERO_STATE

PAGE = 4


class Simulation:
    """A slot holds the whole prefix that led to it, as real keys and values depend on it."""

    def __init__(self, pages, max_running=8, windows=(None,), states=0):
        self.scheduler = Scheduler(
            PagePool(pages), PAGE, max_running, windows=windows, state_count=states
        )
        self.states = {}  # by slot, as `slots`
        self.windows = windows
        self.slots = {}
        self.final_length = {}

    def add(self, prompt, new_tokens, priority=0, salt=""):
        sequence = Sequence(list(prompt), priority, salt)
        self.final_length[sequence] = len(prompt) + new_tokens
        self.scheduler.add(sequence)
        return sequence

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        del self.final_length[sequence]

    def step(self, budget, draft=0):
        step = self.scheduler.schedule(budget)
        spent = sum(len(segment.tokens) - 1 for segment in step.values())
        assert spent <= budget
        if spent < budget and not self.scheduler.states:  # or an urgent one may await a snapshot
            ready = [each.priority for each in self.scheduler.waiting if not each.paused]
            # The less urgent go on only if their room would not be enough for the one that waits.
            first, running = min(ready, default=1000), self.scheduler.running
            if any(each.priority > first for each in step):
                assert running[0].priority <= first
        written = []
        self.slots |= {
            (own, offset): self.slots[shared, offset]
            for segment in step.values()
            for _, shared, own in segment.copies
            for offset in range(segment.cached % PAGE)
        }
        for sequence, segment in step.items():
            assert not sequence.paused
            assert segment.tokens == sequence.tokens[segment.cached :][: len(segment.tokens)] != []
            for number, table in enumerate(segment.tables):
                for at in range(segment.cached, segment.cached + len(segment.tokens)):
                    written.append((table[at // PAGE], at % PAGE))
                    self.slots[written[-1]] = number, sequence.salt, sequence.tokens[: at + 1]
        assert len(written) == len(set(written))
        for sequence, segment in step.items():
            for number, (table, window) in enumerate(
                zip(segment.tables, self.windows, strict=True)
            ):
                first = max(0, segment.cached + 1 - window) if window else 0
                assert table.count(GONE) == first // PAGE
                for at in range(first, segment.cached + len(segment.tokens)):
                    held = self.slots[table[at // PAGE], at % PAGE]
                    assert held == (number, sequence.salt, sequence.tokens[: at + 1])
        drafts = {each: self.add_draft(each, step[each], draft) for each in step}
        if self.scheduler.states:
            self.run_recurrent_layers(step)
        for sequence, segment in step.items():
            if segment.output_rows:
                self.accept_draft(sequence, drafts[sequence])
                sequence.tokens.append(sum(sequence.tokens) % 2)
                if len(sequence.tokens) == self.final_length[sequence]:
                    self.remove(sequence)
        return step

    def add_draft(self, sequence, segment, size):
        """Gives its size. It is two chains, and the first is wrong from its start."""
        size = min(size, self.final_length[sequence] - len(sequence.tokens) - 1)
        tree = DraftTree()
        tree.add_chain([9] * (size // 3))
        tree.add_chain([1] * (size - len(tree)))
        is_added = (
            segment.output_rows and tree and self.scheduler.add_draft(sequence, segment, tree)
        )
        return size if is_added else 0

    def run_recurrent_layers(self, step):
        """Sequences may run in any order, so none may touch a slot that another writes."""
        for sequence, segment in step.items():
            others = {
                slot for each in step if each is not sequence for slot in step[each].state_slots
            }
            assert not {slot for slot in segment.state_slots[1::2] if slot >= 0} & others
            trunk, texts = len(segment.tokens) - len(segment.parents), []
            for row, token in enumerate(segment.tokens):
                read, write = segment.state_slots[2 * row : 2 * row + 2]
                before = texts[-1] if read == NO_SLOT else [] if read == ZERO_STATE else None
                if before is None:
                    salt, before = self.states[read]
                    assert salt == sequence.salt
                if row < trunk:
                    assert before == sequence.tokens[: segment.cached + row]
                else:
                    assert before == texts[trunk + segment.parents[row - trunk]]
                texts.append([*before, token])
                if write != NO_SLOT:
                    self.states[write] = sequence.salt, texts[-1]

    def accept_draft(self, sequence, size):
        """Half of the second chain is right."""
        if size:
            known, path = len(sequence.tokens), list(range(size // 3, size))[: size // 2]
            sequence.tokens += [1] * len(path)
            for at in range(known, known + size):
                is_right = at < len(sequence.tokens)
                for number, table in enumerate(sequence.tables):
                    value = sequence.tokens[: at + 1] if is_right else "wrong"
                    self.slots[table[at // PAGE], at % PAGE] = number, sequence.salt, value
            self.scheduler.settle(sequence, path)

    def fork(self, parent):
        tokens = [*parent.tokens[:-1], 1 - parent.tokens[-1]]
        child = Sequence(tokens, parent.priority, parent.salt)
        self.final_length[child] = self.final_length[parent]
        self.scheduler.fork(parent, child)
        del child.page_keys[(len(child.tokens) - 1) // PAGE :]

    def check_ownership(self):
        pool = self.scheduler.pool
        tables = [table for sequence in self.scheduler.running for table in sequence.tables]
        held = Counter(page for table in tables for page in table if page != GONE)
        assert sorted([*held, *pool._blank, *pool._idle]) == list(range(pool.page_count))
        assert pool._users == [held[page] for page in range(pool.page_count)]
        for order in (self.scheduler.running, self.scheduler.waiting):
            assert list(order) == sorted(order, key=lambda sequence: sequence.priority)
        assert not any(sequence.pages for sequence in self.scheduler.waiting)
        for sequence in self.scheduler.running:
            for table in sequence.tables:
                assert all(held[page] == 1 for page in table[-(-sequence.computed // PAGE) :])


PROMPTS = st.builds(
    lambda stem, length, tail: [stem] * length + tail,
    st.integers(0, 1),
    st.integers(0, 12),
    st.lists(st.integers(0, 1), min_size=1, max_size=6),
)
ACTIONS = st.one_of(
    st.tuples(st.just("add"), PROMPTS, st.integers(1, 14)),
    st.tuples(
        st.just("add"), PROMPTS, st.integers(1, 14), st.integers(-2, 2), st.sampled_from(["", "a"])
    ),
    st.tuples(st.just("step"), st.integers(1, 20), st.integers(0, 9)),
    st.tuples(
        st.sampled_from(["step", "fork", "fork", "pause", "cancel", "fail"]), st.integers(1, 20)
    ),
)


WINDOWS = st.sampled_from([(None,), (None,), (6,), (None, 1), (None, 5, 5), (13, 4)])


@pytest.mark.parametrize("state_counts", [st.just(0), st.integers(1, 24)], ids=["pages", "states"])
@settings(max_examples=400)
@given(
    pages=st.integers(8, 20),
    max_running=st.integers(1, 6),
    windows=WINDOWS,
    actions=st.lists(ACTIONS, min_size=15, max_size=60),
    data=st.data(),
)
def test_nothing_is_leaked_doubly_owned_or_stale(
    state_counts, pages, max_running, windows, actions, data
):
    pages += 8 * (len(windows) - 1)
    simulation, forks = Simulation(pages, max_running, windows, data.draw(state_counts)), 0
    for action, *arguments in actions:
        live = list(simulation.final_length)
        if action == "add":
            simulation.add(*arguments)
        elif action == "step":
            simulation.step(*arguments)
        elif action == "fail":
            simulation.scheduler.schedule(*arguments)
            simulation.scheduler.start_over()
        elif live:
            chosen = live[arguments[0] % len(live)]
            if action == "cancel":
                simulation.remove(chosen)
            elif action == "pause":
                chosen.paused = not chosen.paused
            elif len(chosen.pages) * PAGE < chosen.computed + PAGE:
                simulation.fork(chosen)
                forks += 1
        simulation.check_ownership()
        assert len(simulation.scheduler.running) <= max_running + forks
    while live := list(simulation.final_length):
        if all(sequence.paused for sequence in live):
            live[-1].paused = False
        assert simulation.step(5), "the queue is stuck"
        simulation.check_ownership()
    assert simulation.scheduler.pool.available == pages
    if states := simulation.scheduler.states:
        states.begin_step()
        assert states.pool.available == states.pool.page_count


@given(st.integers(6, 40), WINDOWS, st.integers(1, 20), st.integers(1, 200))
def test_the_longest_sequence_that_is_allowed_can_be_computed(pages, windows, budget, prompt):
    length = min(200, longest(pages, PAGE, windows, 1 + budget))
    simulation = Simulation(pages, windows=windows)
    simulation.add([1] * min(prompt, length), max(1, 1 + length - prompt))
    while simulation.final_length:
        assert simulation.step(budget, draft=3)
    assert simulation.scheduler.preemptions == 0


def test_a_prefix_is_reused_as_far_as_its_windows_are_still_cached():
    simulation = Simulation(pages=40, windows=(None, 6))
    simulation.add([7] * 30, 1)
    while simulation.step(budget=8):
        pass
    pool = simulation.scheduler.pool
    again = simulation.add([7] * 30, 1)
    assert simulation.step(budget=8)[again].cached == 28
    # Only the window's sixth page is lost, and a prefix of six or seven pages needs it.
    del pool._page_by_key[again.page_keys[5] + b"\1"]
    again = simulation.add([7] * 30, 1)
    assert simulation.step(budget=8)[again].cached == 20


def test_requests_that_arrive_together_compute_their_prefix_once():
    simulation = Simulation(pages=20)
    sequences = [simulation.add([7] * 12 + [own], 3) for own in range(3)]
    step = simulation.step(budget=100)
    assert [len(step[sequence].tokens) for sequence in sequences] == [13, 1, 1]


def cached_tokens_of(simulation, sequences, budget):
    while simulation.final_length:
        simulation.step(budget)
    return [each.cached_tokens for each in sequences]


@pytest.mark.parametrize("budget", [7, 1000])
def test_requests_that_arrive_together_start_from_one_snapshot(budget):
    simulation = Simulation(pages=80, states=12)
    sequences = [simulation.add([7] * 21 + [own] * 30, 3) for own in range(3)]
    assert cached_tokens_of(simulation, sequences, budget) == [0, 20, 20]


def test_a_snapshot_is_made_where_a_prompt_parts_from_the_cached_pages():
    simulation, found = Simulation(pages=80, states=12), []
    for own in range(3):
        found += cached_tokens_of(simulation, [simulation.add([7] * 21 + [own] * 30, 3)], 100)
    assert found == [0, 0, 20]


def test_a_next_turn_starts_near_wherever_it_parts_from_the_last():
    def cached_after(kept):
        simulation = Simulation(pages=400, states=12)
        first = simulation.add(list(range(203)), 100)
        cached_tokens_of(simulation, [], 50)
        return cached_tokens_of(simulation, [simulation.add(first.tokens[:kept] + [5] * 9, 1)], 50)

    # At the reply's end, inside it, before a template's last tokens, and inside the prompt.
    found = [cached_after(kept) for kept in (303, 290, 198, 150)]
    assert found == [[300], [256], [192], [128]]


def test_a_long_reply_leaves_only_a_few_snapshots():
    simulation = Simulation(pages=400, states=50)
    simulation.add([1], 500)
    while simulation.step(budget=8, draft=6):
        pass
    assert len(simulation.scheduler.states.pool._idle) == 500 // 64 + 1


def test_decoding_goes_on_beside_a_long_prompt():
    simulation = Simulation(pages=40)
    decoding = simulation.add([1], 50)
    simulation.step(budget=8)
    long = simulation.add([2] * 100, 1)
    step = simulation.step(budget=8)
    assert (len(step[decoding].tokens), len(step[long].tokens)) == (1, 9)


def test_the_newest_is_preempted_and_keeps_its_place_in_the_queue():
    simulation = Simulation(pages=4)
    old, new, later = (simulation.add([own] * 8, 8) for own in (3, 4, 5))
    assert list(simulation.step(budget=100)) == [old, new]
    assert list(simulation.step(budget=100)) == [old]
    assert list(simulation.scheduler.waiting) == [new, later]


@pytest.mark.parametrize(("pages", "max_running"), [(9, 8), (40, 3)], ids=["pages", "batch"])
def test_an_urgent_sequence_takes_the_place_of_the_least_urgent(pages, max_running):
    simulation = Simulation(pages, max_running)
    least, old, new = (simulation.add([n] * 9, 3, rank) for n, rank in enumerate([2, 1, 1]))
    assert list(simulation.step(budget=100)) == [old, new, least]
    equal, urgent = simulation.add([5] * 9, 3, priority=2), simulation.add([6] * 9, 3)
    assert list(simulation.step(budget=100)) == [urgent, old, new]
    assert list(simulation.scheduler.waiting) == [least, equal]


def test_nobody_is_preempted_for_an_urgent_sequence_until_that_admits_it():
    simulation = Simulation(pages=12)
    first = simulation.add([2] * 21, 3, priority=-1)
    others = [simulation.add([n], 9) for n in (3, 4, 5)]
    simulation.step(budget=100)
    second = simulation.add([6] * 41, 1, priority=-1)
    assert list(simulation.step(budget=100)) == [first, *others]
    assert simulation.scheduler.preemptions == 0
    while first in simulation.final_length:
        simulation.step(budget=100)
    assert list(simulation.step(budget=100)) == [second, others[0]]


def test_a_short_prompt_of_another_group_is_read_beside_a_long_one():
    simulation = Simulation(pages=60)
    long = simulation.add([2] * 100, 1)
    simulation.step(budget=12)
    short = Sequence([3] * 5)
    simulation.final_length[short], simulation.scheduler.waiting.groups[short] = 6, "other"
    simulation.scheduler.add(short)
    step = simulation.step(budget=12)
    assert (len(step[long].tokens), len(step[short].tokens)) == (9, 5)


def test_an_urgent_prompt_is_read_before_the_rest_of_a_long_one():
    simulation = Simulation(pages=60)
    long = simulation.add([2] * 100, 1)
    simulation.step(budget=8)
    urgent = simulation.add([3] * 50, 1, priority=-1)
    step = simulation.step(budget=8)
    assert (len(step[urgent].tokens), len(step[long].tokens)) == (9, 1)


@pytest.mark.parametrize("admits_new", [True, False])
def test_a_steps_work_does_not_grow_with_the_queue(admits_new):
    def calls_in_a_step(queued):
        simulation, calls = Simulation(pages=40, max_running=4), []
        for index in range(4 + queued):
            simulation.add([index], 9, priority=index % 3)
        simulation.step(budget=8)
        simulation.scheduler.admits_new = admits_new
        gc.collect()  # a collection would run other libraries' callbacks
        sys.setprofile(lambda *event: calls.append(event[1]))
        try:
            simulation.add([1], 9, priority=-1)
            simulation.scheduler.has_begun_any()
            simulation.scheduler.schedule(8)
        finally:
            sys.setprofile(None)
        return len(calls)

    assert calls_in_a_step(5000) == calls_in_a_step(20)


def test_no_salt_can_pose_as_a_prefix():
    simulation = Simulation(pages=20)
    simulation.add([7] * 4 + [8] * 5, 1)
    simulation.step(budget=100)
    for prefix in (b"", salt_key("")):
        salt = SimpleNamespace(encode=lambda prefix=prefix: prefix + bytes([7, 0, 0, 0] * 4))
        forged = simulation.add([8] * 5, 1, salt=salt)
        assert simulation.step(budget=100)[forged].cached == 0
