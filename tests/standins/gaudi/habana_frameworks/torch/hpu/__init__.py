"""There is no `empty_cache`, no pool for graphs, and no argument to `synchronize`."""

import os
from contextlib import nullcontext

from habana_frameworks.torch import card
from standins.graphs import Tape


def is_available():
    return True


def device_count():
    return 4


def set_device(device):
    """A card that the environment names already is kept, with no error."""
    if modules := os.environ.get("HABANA_VISIBLE_MODULES"):
        os.environ.setdefault("HLS_MODULE_ID", modules.split(",")[device])
    elif "HLS_MODULE_ID" not in os.environ:
        assert device == 0, "without HABANA_VISIBLE_MODULES, only 0 can be chosen"


def synchronize():
    card.flush()


def mem_get_info():
    return card.BYTES - memory_allocated(), card.BYTES


def memory_allocated():
    return 1 << 20


class Stream:
    pass


def stream(stream):
    assert isinstance(stream, Stream)
    return nullcontext()


class Event:
    def record(self, stream=None):
        self._copies = card.in_flight.copy()
        card.in_flight.clear()

    def synchronize(self):
        for target, values in self._copies:
            target.numpy()[...] = values.numpy()


class HPUGraph:
    def __init__(self):
        assert card.IS_LAZY, "eager mode has no HPU graphs"
        self._tape = Tape()

    def capture_begin(self, dry_run=False):
        self._tape.__enter__()

    def capture_end(self):
        self._tape.__exit__(None, None, None)
        card.recipes.add(self)

    def replay(self, asynchronous=False):
        card.calls["replay"] += 1
        self._tape.replay()
