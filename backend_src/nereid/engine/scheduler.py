"""Decides what each step computes. It knows tokens and pages, and nothing of how they are chosen.

There are no phases: a sequence's computed tokens catch up with its known ones. A prompt is far
behind, a decoding sequence is one behind, and a preempted one starts again from what is cached.
"""

import math
import sys
from collections import Counter
from itertools import islice
from typing import Generic, TypeVar

from nereid.engine.pages import GONE, PagePool
from nereid.engine.sequence import Segment, Sequence
from nereid.engine.states import RecurrentStates
from nereid.engine.tables import PageTables, Tables
from nereid.engine.tree import DraftTree
from nereid.engine.waiting import WaitingQueue
from nereid.options import MAX_SEQUENCES

S = TypeVar("S", bound=Sequence)


class Scheduler(Generic[S]):
    def __init__(
        self,
        pool: PagePool,
        page_size: int,
        max_sequences: int,
        chunks: bool = True,
        windows: tuple[int | None, ...] = (None,),
        attention_cost_position: float = math.inf,
        state_count: int = 0,
    ) -> None:
        """A token at the position `attention_cost_position` is twice as much work as the first."""
        self.pool = pool
        self.running: list[S] = []  # most urgent first, then oldest first
        self.waiting = WaitingQueue[S]()
        self.preemptions = 0
        self.prompt_tokens = self.cached_tokens = 0
        self.admits_new = True  # if False, only sequences that have run before are admitted
        self._page_tables = PageTables(pool, page_size, windows)
        self.states = RecurrentStates(state_count, page_size) if state_count else None
        self._page_size = page_size
        self._max_sequences = max_sequences
        # A beam search that narrowed for a while can grow back beyond the batch's size.
        self._max_in_step = max(max_sequences, MAX_SEQUENCES)
        self._chunks = chunks
        self._attention_cost_position = attention_cost_position

    @property
    def streams(self) -> int:
        """How many running sequences are decoding."""
        return sum([len(each.tokens) - each.computed <= 1 for each in self.running])

    def work_of(self, position: int) -> float:
        """What a token at this position costs, as a multiple of the first token's cost."""
        return 1 + position / self._attention_cost_position

    def add(self, sequence: S) -> None:
        """Queues a sequence. It must never outgrow the whole pool, or it would block the queue."""
        self.waiting.add(sequence)

    def fork(self, parent: S, child: S) -> None:
        """The child starts with the parent's tokens and shares its pages, until either writes."""
        child.computed, child.page_keys = parent.computed, list(parent.page_keys)
        child.tables = [list(table) for table in parent.tables]
        if child.tables:
            self._page_tables.extend(child.tables, 0, 0, is_new=True)
        if self.states:
            self.states.fork(parent, child)
        child.cached_tokens = parent.cached_tokens
        if group := self.waiting.groups.get(parent):
            self.waiting.groups[child] = group
        if parent in self.waiting:
            self.waiting.add(child, first=True)
        else:
            self.running.insert(self.running.index(parent) + 1, child)

    def remove(self, sequence: S) -> None:
        if sequence in self.waiting:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        self._mark_computed(sequence, sequence.computed)
        self._page_tables.shorten(sequence.tables, 0)
        if self.states:
            self.states.release(sequence)
        sequence.tables, sequence.computed = [], 0

    def restart(self, sequence: S) -> None:
        """Frees a sequence's pages and requeues it first, so that its tokens can be rewritten."""
        self.remove(sequence)
        self.waiting.add(sequence, first=True)
        sequence.page_keys = []

    def has_begun_any(self) -> bool:
        return bool(self.running) or self.waiting.has_begun_any

    def schedule(self, budget: int, work: float = math.inf) -> dict[S, Segment]:
        """Plans a step while none is under way, and preempts if nothing could run otherwise."""
        # Paused beams may be waiting for a sibling that their own pages keep out of the batch.
        while not (step := self.plan(budget, work)) and self.running and self._next_waiting():
            if any(each.awaits_image for each in self.running):  # it will soon go on by itself
                break
            self._preempt_newest()
        return step

    def reserve(self, sequence: S, slots: int) -> bool:
        """Makes room past a scheduled sequence's known tokens, if that needs no preemption."""
        end = len(sequence.tokens) + slots
        return self._page_tables.extend(sequence.tables, end, end)

    def draft_room(self, segment: Segment) -> int:
        """The most nodes that a draft at the end of this segment may have."""
        if not self.states:
            return sys.maxsize
        return self.states.draft_room() if len(segment.tokens) == 1 else 0

    def add_draft(self, sequence: S, segment: Segment, draft: DraftTree) -> bool:
        """Appends a draft to the sequence's segment, if there is room."""
        if len(draft) > self.draft_room(segment) or not self.reserve(sequence, len(draft)):
            return False
        if self.states:
            segment.state_slots += self.states.add_draft(sequence, draft.parents)
        segment.tokens += draft.tokens
        segment.parents = draft.parents
        segment.output_rows += len(draft)
        return True

    def settle(self, sequence: S, path: list[int]) -> None:
        """Counts a draft's accepted nodes as computed, and frees the room of the rejected ones."""
        if self.states:
            self.states.keep_path(sequence, path)
        self._mark_computed(sequence, sequence.computed + len(path))
        self._page_tables.shorten(sequence.tables, len(sequence.tokens))

    def take_back(self, sequence: S) -> None:
        """Forgets that the last planned step computed a tentative sequence's token."""
        if self.states:
            self.states.take_back(sequence)
        else:
            sequence.computed -= 1

    def start_over(self) -> None:
        """Preempts all and empties the prefix cache. Sequences keep their tokens and order."""
        while self.running:
            self._preempt_newest()
        self.pool.forget()
        if self.states:
            self.states.forget()

    def plan(self, budget: int, work: float = math.inf) -> dict[S, Segment]:
        """Gives each running sequence a token, and prompts more, the most urgent first.

        `budget` limits those further tokens, and `work` their cost by `work_of`.
        The step counts as computed from here on. If it then fails, call `start_over`.
        """
        if self.states:
            self.states.begin_step()
        step: dict[S, Segment] = {}
        index, is_blocked, short = 0, False, None
        if budget > 0 and self.waiting:
            self._admit_fairly(self._max_chunk_tokens(budget))
            short = self._admit_short(budget // 2)
        set_aside = len(short.tokens) - short.computed - 1 if short else 0
        budget -= set_aside
        while index < len(self.running) or (
            budget > 0
            and not is_blocked
            and self._admit(self._next_waiting(), self._max_chunk_tokens(budget))
        ):
            if count := self._advance_streams(index, step, short):
                index += count
                continue
            if budget > 0 and not is_blocked:
                is_blocked = not self._admit_urgent(index, self._max_chunk_tokens(budget))
                if index == len(self.running):
                    break
            sequence = self.running[index]
            price = self.work_of(sequence.computed)
            extra = int(max(0, min(budget, work / price)))
            if sequence is short:
                budget, extra = budget + set_aside, set_aside
            max_chunk = self._max_chunk_tokens(extra)
            if sequence.images:
                max_chunk = sequence.images.chunk(sequence.computed, max_chunk, 1 + budget)
            if sequence.paused or not max_chunk or len(step) >= self._max_in_step:
                index += 1
            elif sequence.is_tentative and self.states and not self.states.pool.available:
                index += 1  # it needs a second state slot, which is not worth a preemption
            elif segment := self._advance(sequence, max_chunk):
                step[sequence] = segment
                spent = len(segment.tokens) - 1
                budget = budget - spent if sequence.computed == len(sequence.tokens) else 0
                work -= spent * price
                index += 1
            else:
                self._preempt_newest()
        return step

    def _advance_streams(self, first: int, step: dict[S, Segment], short: S | None) -> int:
        """Adds the sequences from `first` on that are one token behind, and gives their number.

        They are most of a step, and need none of `plan`'s weighing of budgets and priorities.
        """
        if self.waiting.outranks(self.running[-1].priority):
            return 0
        before = len(step)
        for sequence in islice(self.running, first, first + self._max_in_step - before):
            if sequence.computed + 1 != len(sequence.tokens) or sequence is short:
                break
            if (
                sequence.paused
                or sequence.is_tentative
                or (sequence.images and sequence.awaits_image)
            ):
                break
            if not (segment := self._advance(sequence, 1)):
                break
            step[sequence] = segment
        return len(step) - before

    def _next_waiting(self) -> S | None:
        """The next to admit. Within a priority, a group with nothing running goes first."""
        first = self.waiting.first_ready(self.admits_new)
        if first is None or first not in self.waiting.groups:
            return first
        other = self.waiting.first_ready(self.admits_new, but_for=self._running_groups())
        return other if other and other.priority == first.priority else first

    def _running_groups(self) -> set[str | None]:
        """Paused beams do not count, since they may be waiting for one that is in the queue."""
        moving = (each for each in self.running if not (each.search and each.paused))
        return set(map(self.waiting.groups.get, moving))

    def _max_chunk_tokens(self, budget: int) -> int:
        return 1 + budget if self._chunks else sys.maxsize

    def _admit_urgent(self, index: int, max_chunk: int) -> bool:
        """Admits a sequence that outranks those running from `index` on, preempting as needed.

        Gives False if there is one, and preempting all of them would not make room for it.
        """
        if not self.waiting.outranks(priority := self.running[index].priority):
            return True
        if (sequence := self._next_waiting()) is None or sequence.priority >= priority:
            return True
        if not self._admit_by_preempting(self.running[index:][::-1], sequence, max_chunk):
            return False
        self.running.insert(index, self.running.pop())
        return True

    def _admit_fairly(self, max_chunk: int) -> None:
        """Admits a sequence whose group has nothing running, by preempting the largest groups."""
        groups = self.waiting.groups
        if not (groups and self.running):
            return
        batch_slots: Counter[str] = Counter()
        before_search: dict[str, int] = {}
        priority, held = self.running[-1].priority, []
        for each in self.running:
            if group := groups.get(each):
                earlier = batch_slots[group]
                if each.search:  # it stalls without any one beam, so they are kept together
                    earlier = before_search.setdefault(each.search, earlier)
                held.append((earlier * (each.priority == priority), each))
                batch_slots[group] += each.batch_slots
        if len(batch_slots) == len(held):  # no group has a second sequence
            return
        sequence = self._next_waiting()
        if not sequence or sequence.priority != priority:
            return
        if sequence in groups and groups[sequence] in self._running_groups():
            return
        if sequence.search:
            held = [pair for pair in held if pair[1].search != sequence.search]
        # A group keeps as many batch slots as the newcomer would get.
        held.sort(key=lambda pair: pair[0])
        spare = [each for earlier, each in reversed(held) if earlier >= sequence.batch_slots]
        if spare and not self._would_fit(sequence, max_chunk, without=[]):
            self._admit_by_preempting(spare, sequence, max_chunk)

    def _admit_short(self, limit: int) -> S | None:
        """Admits a prompt of up to `limit` tokens, if another group's would fill the step."""
        groups, sequence = self.waiting.groups, self._next_waiting()
        if not (self._chunks and sequence and sequence in groups and len(sequence.tokens) <= limit):
            return None
        is_held_up = any(
            len(each.tokens) - each.computed > 2 * limit and groups.get(each) != groups[sequence]
            for each in self.running
        )
        is_equal = is_held_up and self.running[-1].priority == sequence.priority
        return sequence if is_equal and self._admit(sequence, limit) else None

    def _admit_by_preempting(self, victims: list[S], sequence: S, max_chunk: int) -> bool:
        """Preempts victims in order until the sequence fits, or none if it never would."""
        if self._admit(sequence, max_chunk, is_urgent=True):
            return True
        if victims and self._would_fit(sequence, max_chunk, without=victims):
            for victim in victims:
                self._preempt(victim)
                if self._admit(sequence, max_chunk, is_urgent=True):
                    return True
        return False

    def _would_fit(self, sequence: S, max_chunk: int, without: list[S]) -> bool:
        """Whether the batch and the pool would have room, if `without` were preempted."""
        gone = set(without)
        kept = [each for each in self.running if each not in gone]
        if not self._fits_in_batch(sequence, kept):
            return False
        _, _, tables = self._cached_prefix(sequence)
        known = len(sequence.tokens)
        end = min(known, len(tables[0]) * self._page_size + max_chunk)
        new = sum(self._page_tables.missing_pages(tables, known, end))
        # This cheap bound spares counting every page in each step that the sequence waits.
        if new > self.pool.available + sum(len(x) for each in without for x in each.tables):
            return False
        used = set[int]().union(*tables, *(table for each in kept for table in each.tables))
        return len(used - {GONE}) + new <= self.pool.page_count

    def _fits_in_batch(self, sequence: S, beside: list[S]) -> bool:
        taken = sum(each.batch_slots for each in beside)
        return not beside or taken + sequence.batch_slots <= self._max_sequences

    def _cached_prefix(self, sequence: S) -> tuple[list[bytes], int, Tables]:
        """A sequence's page keys, how many of them are cached, and the tables to resume from."""
        skippable = (
            sequence.first_output if sequence.needs_all_outputs else len(sequence.tokens) - 1
        )
        keys = sequence.keys(skippable // self._page_size, self._page_size)
        tables = self._page_tables.cached(keys)
        matched = len(tables[0])
        if self.states:
            tables = self._up_to_snapshot(self.states, keys, tables)
        return keys, matched, tables

    def _admit(self, sequence: S | None, max_chunk: int, is_urgent: bool = False) -> bool:
        """Reserves pages for all known tokens, so that a prompt is not begun only to be dropped."""
        if sequence is None or not self._fits_in_batch(sequence, self.running):
            return False
        keys, matched, tables = self._cached_prefix(sequence)
        # Waiting a step for a snapshot is quicker than computing its tokens again.
        if (states := self.states) and (
            not states.pool.available or (not is_urgent and states.will_have_better(keys[:matched]))
        ):
            return False
        cached, known = len(tables[0]) * self._page_size, len(sequence.tokens)
        if not self._page_tables.extend(tables, known, min(known, cached + max_chunk), is_new=True):
            return False
        self.waiting.remove(sequence)
        self.running.append(sequence)
        sequence.tables, sequence.computed = tables, cached
        if self.states:
            self.states.admit(sequence, matched * self._page_size)
        if sequence.is_new:
            sequence.cached_tokens = sequence.computed
            self.prompt_tokens += known
            self.cached_tokens += sequence.computed
        return True

    def _up_to_snapshot(self, states: RecurrentStates, keys: list[bytes], tables: Tables) -> Tables:
        """Shortens a cached prefix until the recurrent layers can go on from it too."""
        while (pages := states.cached_pages(keys[: len(tables[0])])) < len(tables[0]):
            tables = self._page_tables.cached(keys[:pages])
        return tables

    def _advance(self, sequence: S, max_chunk: int) -> Segment | None:
        """Makes a sequence's next segment. Gives None if it lacks pages or a state slot."""
        if self.states and not self.states.can_advance(sequence):
            return None
        tables, start = sequence.tables, sequence.computed
        known = len(sequence.tokens)
        end = known if known <= start + max_chunk else start + max_chunk
        if (copies := self._page_tables.prepare_write(tables, start, end, known)) is None:
            return None
        if sequence.outputs_every_row or start + 1 == known:
            output_rows = end - start
        else:
            output_rows = max(0, end - max(start, sequence.first_output))
        tokens = sequence.tokens[start:end]
        segment = Segment(tables[0], start, tokens, output_rows, [], copies, tables[1:], sequence)
        if images := sequence.images:
            segment.image_runs, segment.shift = images.runs_in(start, end), images.shift_at(start)
        segment.lora_slot = sequence.lora_slot
        if self.states:
            follower = self._next_waiting() if len(tokens) > 1 else None
            segment.state_slots = self.states.advance(sequence, end, follower)
        # Pages are cached before the step runs, so that requests which arrive together share them.
        self._mark_computed(sequence, end)
        return segment

    def _mark_computed(self, sequence: S, end: int) -> None:
        # A page whose last token is still being chosen gets its key at the next call.
        size, tokens = self._page_size, sequence.tokens
        index = (sequence.computed - 1) // size if sequence.computed else 0
        while (index + 1) * size <= end and (index + 1) * size <= len(tokens) - (tokens[-1] < 0):
            self._page_tables.publish(sequence.tables, index, sequence.keys(index + 1, size)[index])
            index += 1
        sequence.computed = end

    def _preempt_newest(self) -> None:
        """Preempts the newest of the lowest-priority sequences, and requeues it first."""
        self._preempt(self.running[-1])

    def _preempt(self, sequence: S) -> None:
        self.remove(sequence)
        self.waiting.add(sequence, first=True)
        self.preemptions += 1
