"""Gives each request's LoRA adapter a slot on the device, in place of an idle one if need be.

A request holds its slot until it ends, so it finishes on the weights that it began with. Until it
has one it is paused in the queue, where others pass it.
"""

import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from nereid.engine.lora.adapter import LoraAdapter
from nereid.engine.lora.catalog import blaming_adapter
from nereid.engine.runners.base import Runner
from nereid.engine.search.generation import Generation
from nereid.errors import InvalidRequest, StartupError

log = logging.getLogger(__name__)

WRITING_SECONDS = 0.01  # between two steps, so that other requests go on while an adapter is read


@dataclass(eq=False)
class LoraSlot:
    index: int
    version: bytes = b""  # of the adapter that it holds, or is getting
    users: dict[str, Generation] = field(default_factory=dict)  # by request id
    writes: Iterator[None] | None = None  # what is left to do before it can be used
    last_used: float = -math.inf


class LoraSlots:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._slots = [
            LoraSlot(index) for index in range(runner.lora.room.slots if runner.lora else 0)
        ]
        self._waiting: dict[str, Generation] = {}  # the requests that have no slot yet
        self._held: dict[str, LoraSlot] = {}
        self._has_news = False  # a waiting request may now get a slot

    def __len__(self) -> int:
        return len(self._slots)

    def check(self, adapter: LoraAdapter) -> None:
        """Raises InvalidRequest if the adapter does not fit the model, without reading weights."""
        assert self._runner.lora
        with blaming_adapter(adapter.name):
            self._runner.lora.check(adapter.path)
            _check_unchanged(adapter)

    def preload(self, adapters: list[LoraAdapter]) -> None:
        """Checks every adapter, and loads as many as there are slots."""
        try:
            for adapter in adapters:
                self.check(adapter)
        except InvalidRequest as error:
            raise StartupError(str(error)) from error
        for slot, adapter in zip(self._slots, adapters, strict=False):
            try:
                list(self._write(slot, adapter))
                slot.version, slot.last_used = adapter.version, time.monotonic()
            except InvalidRequest as error:  # one that a client loaded must not stop a restart
                log.error("%s", error)

    def admit(self, generation: Generation) -> None:
        self._waiting[generation.request_id], self._has_news = generation, True

    def release(self, request_id: str) -> None:
        """Frees an ended request's claim on a slot, if it has one."""
        if slot := self._held.pop(request_id, None):
            del slot.users[request_id]
            slot.last_used = time.monotonic()
        if slot or self._waiting.pop(request_id, None):
            self._has_news = True

    def advance(self) -> tuple[list[Generation], dict[Generation, InvalidRequest]]:
        """Gives the requests that can now run, and those whose adapter could not be read."""
        ready = self._assign() if self._has_news else []
        failed = {}
        if slot := next((slot for slot in self._slots if slot.writes and slot.users), None):
            try:
                ready += self._continue_writing(slot)
            except InvalidRequest as error:
                slot.version, slot.writes = b"", None
                failed = dict.fromkeys(slot.users.values(), error)
        for generation in ready:
            for branch in generation.branches:
                branch.lora_slot = self._held[generation.request_id].index
        return ready, failed

    def _assign(self) -> list[Generation]:
        """Hands out slots by priority, then by arrival. Gives those whose slot is ready."""
        ready, draining, self._has_news = [], None, False
        for generation in sorted(self._waiting.values(), key=lambda x: x.request.options.priority):
            assert generation.request.lora
            slot = self._slot_for(generation.request.lora)
            if slot is None:
                # Later requests may not join the least used slot, or busy ones would never free.
                draining = draining or min(self._slots, key=lambda slot: len(slot.users))
            elif slot is not draining:
                request_id = generation.request_id
                slot.users[request_id], self._held[request_id] = self._waiting.pop(request_id), slot
                ready += [] if slot.writes else [generation]
        return ready

    def _slot_for(self, adapter: LoraAdapter) -> LoraSlot | None:
        """Finds the adapter's slot, or gives it the one idle for longest. None if all are busy."""
        for slot in self._slots:
            if slot.version == adapter.version:
                return slot
        if not (idle := [slot for slot in self._slots if not slot.users]):
            return None
        slot = min(idle, key=lambda slot: slot.last_used)
        slot.version, slot.writes = adapter.version, self._write(slot, adapter)
        return slot

    def _continue_writing(self, slot: LoraSlot) -> list[Generation]:
        assert slot.writes
        pause = None
        for _ in slot.writes:
            # The time counts from after the first write, which waits for the device's step.
            pause = pause or time.monotonic() + WRITING_SECONDS
            if time.monotonic() >= pause:
                return []
        slot.writes = None
        return list(slot.users.values())

    def _write(self, slot: LoraSlot, adapter: LoraAdapter) -> Iterator[None]:
        with blaming_adapter(adapter.name):
            _check_unchanged(adapter)
            yield from self._runner.write_lora(slot.index, adapter.path)
            _check_unchanged(adapter)


def _check_unchanged(adapter: LoraAdapter) -> None:
    if not adapter.is_unchanged:
        raise InvalidRequest("its files have changed or gone since it was loaded; load it again")
