"""The slots that hold recurrent layers' states: of running sequences, of drafts, and snapshots.

A state cannot be rewound, so a cached prefix is of use only as far as a snapshot of it. One state
can be as large as the pages of a thousand tokens, so snapshots are few, each at a page's end:

- shortly before a prompt's end, from where the next turn of a conversation will differ;
- where a prompt parts from the cached pages, or from the next prompt in the queue;
- at up to `PERIODIC_SNAPSHOTS` even intervals, for what parts anywhere else;
- and one that rolls along, at a sequence's last full page, for the next turn or a preemption.

No state is ever copied. A slot that others need is only read, and the step writes another.
"""

from typing import NamedTuple

from nereid.engine.pages import GONE, PagePool
from nereid.engine.sequence import Sequence, chain_state_slots
from nereid.ops.state_slots import MAX_STATE_WRITES, NO_SLOT, ZERO_STATE

# Chat templates end a prompt with up to this many tokens that they leave out of the history.
GENERATION_PROMPT_TOKENS = 8
SHORTEST_INTERVAL_PAGES = 16
PERIODIC_SNAPSHOTS = 8
DRAFTS_SHARE = 1 / 3  # of the slots, so that a busy step's drafts do not evict every snapshot


class Snapshot(NamedTuple):
    sequence: Sequence
    position: int
    slot: int


class RecurrentStates:
    def __init__(self, slot_count: int, page_size: int) -> None:
        self.pool, self._page_size = PagePool(slot_count), page_size
        # The slots that a step reads, and its snapshots, are held until the next step is planned,
        # because within a step sequences run in any order.
        self._being_read: list[int] = []
        self._being_written: list[Snapshot] = []
        self._before_tentative: dict[Sequence, tuple[int, int]] = {}  # a position and its slot
        self._draft_slots_left = 0

    def begin_step(self) -> None:
        """Publishes the snapshots that the last step wrote."""
        for sequence, position, slot in self._being_written:
            if position <= len(sequence.tokens):  # unless it ended with its last token unknown
                self._publish(sequence, position, slot)
        self._end_holds()
        self._draft_slots_left = int(self.pool.page_count * DRAFTS_SHARE)

    def forget(self) -> None:
        """Drops every snapshot."""
        self._end_holds()
        self.pool.forget()

    def cached_pages(self, keys: list[bytes]) -> int:
        """How many of these pages lead up to the last snapshot among them."""
        slots = self.pool.find(keys)
        return next((count for count in range(len(slots), 0, -1) if slots[count - 1] != GONE), 0)

    def will_have_better(self, keys: list[bytes]) -> bool:
        """Whether the step being planned writes a later snapshot of this prefix than any cached."""
        return any(
            keys[pages - 1 : pages] == each.sequence.page_keys[pages - 1 : pages] != []
            and pages > self.cached_pages(keys)
            for each in self._being_written
            for pages in [each.position // self._page_size]
        )

    def admit(self, sequence: Sequence, matched: int) -> None:
        """Starts a sequence from the snapshot at its `computed`. Cached pages reach `matched`."""
        if pages := sequence.computed // self._page_size:
            (sequence.state,) = self.pool.find([sequence.page_keys[pages - 1]])
            self.pool.acquire([sequence.state], 0)
        end = len(sequence.tokens) - GENERATION_PROMPT_TOKENS
        sequence.snapshot_positions = frozenset([matched, end - end % self._page_size])

    def fork(self, parent: Sequence, child: Sequence) -> None:
        child.state, child.draft_states = parent.state, []
        if child.state != ZERO_STATE:
            self.pool.acquire([child.state], 0)

    def release(self, sequence: Sequence) -> None:
        own = [] if sequence.state == ZERO_STATE else [sequence.state]
        self.pool.release(own + sequence.draft_states)
        sequence.state, sequence.draft_states = ZERO_STATE, []

    def can_advance(self, sequence: Sequence) -> bool:
        return bool(self.pool.available) or self._is_sole_user(sequence)

    def advance(self, sequence: Sequence, end: int, follower: Sequence | None) -> list[int]:
        """A segment's `state_slots`, for the tokens up to `end`. `follower` is next in line."""
        start, size, read = sequence.computed, self._page_size, sequence.state
        self._make_writable(sequence)
        slots = chain_state_slots(end - start, read, sequence.state)
        if follower:
            sequence.snapshot_positions |= {self._common_prefix(sequence, follower, end)}
        inside = range(start - start % size + size, end, size)
        wanted = [position for position in inside if self._is_lasting(sequence, position)]
        for position in wanted[::-1][: min(MAX_STATE_WRITES - 1, self.pool.available)]:
            (slot,) = self._take(1)
            slots[2 * (position - start) - 1] = slot
            self._being_written.append(Snapshot(sequence, position, slot))
        self._snapshot_if_at_page_end(sequence, end, sequence.state)
        return slots

    def take_back(self, sequence: Sequence) -> None:
        """Returns a tentative sequence to the state that the last step read."""
        self.release(sequence)
        sequence.computed, sequence.state = self._before_tentative.pop(sequence)
        if sequence.state != ZERO_STATE:
            self.pool.acquire([sequence.state], 0)

    def draft_room(self) -> int:
        return min(MAX_STATE_WRITES - 1, self._draft_slots_left, self.pool.available)

    def add_draft(self, sequence: Sequence, parents: list[int]) -> list[int]:
        """Gives each node a slot of its own, so that any path can be kept with no more work."""
        self._draft_slots_left -= len(parents)
        own = sequence.draft_states = self._take(len(parents))
        slots: list[int] = []
        for node, parent in enumerate(parents):
            read = sequence.state if parent < 0 else own[parent]
            slots += NO_SLOT if parent == node - 1 else read, own[node]
        return slots

    def keep_path(self, sequence: Sequence, path: list[int]) -> None:
        """Makes the state after a draft's accepted `path` the sequence's, and frees the rest."""
        own = sequence.draft_states
        for position, node in enumerate(path, sequence.computed + 1):
            self._snapshot_if_at_page_end(sequence, position, own[node])
        if path:
            sequence.state, own[path[-1]] = own[path[-1]], sequence.state
        self.pool.release(own)
        sequence.draft_states = []

    def _take(self, count: int) -> list[int]:
        slots = self.pool.acquire([], count)
        assert slots is not None, "the caller checks that there are enough"
        return slots

    def _is_sole_user(self, sequence: Sequence) -> bool:
        return sequence.state != ZERO_STATE and not self.pool.is_shared(sequence.state)

    def _make_writable(self, sequence: Sequence) -> None:
        old = sequence.state
        if sequence.is_tentative:
            self._before_tentative[sequence] = sequence.computed, old
        elif self._is_sole_user(sequence) and not (
            self.pool.is_published(old) and self.pool.available
        ):
            self.pool.unpublish(old)  # a snapshot is not worth a preemption
            return
        (sequence.state,) = self._take(1)
        if old != ZERO_STATE:
            self._being_read.append(old)

    def _snapshot_if_at_page_end(self, sequence: Sequence, position: int, slot: int) -> None:
        if position % self._page_size == 0:
            self.pool.acquire([slot], 0)
            self._being_written.append(Snapshot(sequence, position, slot))

    def _is_lasting(self, sequence: Sequence, position: int) -> bool:
        """Whether a snapshot at this position stays until evicted, unlike the rolling one."""
        interval = SHORTEST_INTERVAL_PAGES * self._page_size
        while interval * PERIODIC_SNAPSHOTS < len(sequence.tokens):
            interval *= 2
        return position in sequence.snapshot_positions or position % interval == 0

    def _common_prefix(self, sequence: Sequence, follower: Sequence, end: int) -> int:
        """The tokens, in whole pages, that two sequences share. 0 if they part after `end`."""
        size = self._page_size
        usable = (len(follower.tokens) - 1) // size
        count = min(usable, (len(sequence.tokens) - 1) // size, end // size + 1)
        pairs = zip(sequence.keys(count, size), follower.keys(count, size), strict=True)
        shared = size * sum(own == other for own, other in pairs)
        return shared if shared <= end else 0

    def _publish(self, sequence: Sequence, position: int, slot: int) -> None:
        key = sequence.keys(position // self._page_size, self._page_size)[-1]
        self.pool.publish(slot, key)
        if self.pool.is_published(slot) and not self._is_lasting(sequence, position):
            if sequence.rolling_snapshot != key:
                self.pool.unpublish(*self.pool.find([sequence.rolling_snapshot]))
            sequence.rolling_snapshot = key

    def _end_holds(self) -> None:
        # The pool evicts the last of these first, so a sequence's latest snapshot leads.
        written = sorted(self._being_written, key=lambda each: -each.position)
        self.pool.release([each.slot for each in written] + self._being_read)
        self._being_read, self._being_written, self._before_tentative = [], [], {}
