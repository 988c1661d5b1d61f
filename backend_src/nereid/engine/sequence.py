"""What the scheduler knows of a sequence, and the segment that it gives a runner for each."""

import sys
from collections.abc import Collection
from dataclasses import dataclass, field

from nereid.engine.images.prompt import ImageRun, PromptImages
from nereid.engine.pages import page_key, salt_key
from nereid.engine.tables import PageCopy, Tables
from nereid.ops.state_slots import NO_SLOT, ZERO_STATE


class Sequence:
    def __init__(self, tokens: list[int], priority: int = 0, salt: str = "") -> None:
        self.tokens = tokens  # the last is negative while a device is still choosing it
        self.priority = priority  # lower is more urgent
        self.salt = salt  # only sequences with the same salt share pages
        self.lora_version = b""  # only sequences with the same LoRA weights share pages
        self.lora_slot = NO_SLOT  # where the device holds those weights
        self.images: PromptImages | None = None
        self.paused = False  # it keeps its place, and is not computed
        # Set while a step is planned ahead of its grammar's mask. A late mask undoes that step.
        self.is_tentative = False
        self.batch_slots = 1  # its share of the batch: more if it is going to fork
        self.search = ""  # beams with the same one wait for each other after each token
        # The first position whose hidden state is wanted. The last token's always is.
        self.outputs_from = sys.maxsize
        self.needs_all_outputs = False  # wanted states are computed even if their pages are cached
        self.outputs_every_row = False  # the state of every token that is computed is wanted
        self.computed = 0  # how many of its tokens are in the KV cache
        self.tables: Tables = []
        self.page_keys: list[bytes] = []
        self.cached_tokens: int | None = None  # its prefix cache hit, when it first ran
        # For a model with recurrent layers; see `RecurrentStates`.
        self.state = ZERO_STATE  # the slot of the state after its computed tokens
        self.draft_states: list[int] = []  # the slots of the states after its draft's nodes
        self.snapshot_positions: frozenset[int] = frozenset()
        self.rolling_snapshot = b""  # the page key of the snapshot that its next one replaces

    @property
    def is_new(self) -> bool:
        return self.cached_tokens is None

    @property
    def pages(self) -> list[int]:
        return self.tables[0] if self.tables else []

    @property
    def first_output(self) -> int:
        return min(self.outputs_from, len(self.tokens) - 1)

    @property
    def awaits_image(self) -> bool:
        return self.images is not None and not self.images.chunk(self.computed, 1, sys.maxsize)

    def keys(self, count: int, page_size: int) -> list[bytes]:
        """The prefix cache's keys for its first `count` pages."""
        keys = self.page_keys
        for index in range(len(keys), count):
            start, stop = index * page_size, (index + 1) * page_size
            before = keys[-1] if keys else salt_key(self.salt, self.lora_version)
            if self.images:
                before += self.images.digests(start, stop)
            keys.append(page_key(before, self.tokens[start:stop]))
        return keys[:count]


@dataclass(slots=True)
class Segment:
    """New tokens on top of a cached prefix."""

    pages: list[int]
    cached: int
    tokens: list[int]
    output_rows: int  # how many of the last tokens need their hidden states
    # The last slots may be a tree. This is each node's parent, or -1 for the slot before them.
    parents: list[int] = field(default_factory=list)
    copies: list[PageCopy] = field(default_factory=list)  # shared pages to copy before it writes
    more_pages: Tables = field(default_factory=list)  # its page tables after the first
    sequence: Sequence | None = None  # for runners and drafters that follow sequences
    # With recurrent layers, two for each token: the slot that it reads, and the one that it writes.
    state_slots: list[int] = field(default_factory=list)
    image_runs: Collection[ImageRun] = ()  # the images' runs that its tokens overlap
    shift: int = 0  # what earlier images add to its first token's rotary position
    lora_slot: int = NO_SLOT

    @property
    def tables(self) -> Tables:
        return [self.pages, *self.more_pages]

    def slots_of(self, run: ImageRun) -> range:
        return range(max(run.start, self.cached), min(run.stop, self.cached + len(self.tokens)))


def chain_state_slots(tokens: int, read: int, write: int = NO_SLOT) -> list[int]:
    """The `state_slots` of tokens in a row: the first reads a state, and the last writes one."""
    return [read] + [NO_SLOT] * (2 * tokens - 2) + [write]
