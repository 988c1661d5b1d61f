"""Records the kernel calls of a forward pass once, so that a step is a single call into C.

The pass runs on a stand-in batch whose three lengths differ, so each call's row count shows which
length it follows. A replay fills in the real lengths and the real batch's addresses.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nereid.ops.cpu.calls import POINTERS, Calls, join_calls
from nereid.ops.interface import Batch, Change


def lengths_of(batch: Batch) -> tuple[int, int, int]:
    return batch.output_rows.shape[0], batch.spans.shape[0], batch.tokens.shape[0]


OUTPUT_ROWS, SPANS, TOKENS = 1, 2, 3  # one more than their places in lengths_of


def _stand_in(others: int = 0, has_lora: bool = False) -> Batch:
    return Batch(
        tokens=torch.empty(TOKENS),
        positions=torch.empty(TOKENS),
        slots=torch.empty(TOKENS),
        output_rows=torch.empty(OUTPUT_ROWS),
        pages=torch.empty(SPANS),
        parents=torch.empty(SPANS),
        ancestors=torch.empty(TOKENS, 2),
        spans=torch.empty(SPANS, 6),
        state_slots=torch.empty(TOKENS, 2),
        image_rows=torch.empty(TOKENS),
        ahead=torch.empty(TOKENS),
        lora_slots=torch.empty(TOKENS, 1) if has_lora else None,
        others=tuple(_stand_in() for _ in range(others)),
    )


class Recorder(TorchFunctionMode):
    """Collects kernel calls. Arithmetic in plain torch raises, as a replay would omit it."""

    def __init__(
        self, capacity: tuple[int, ...], other_tables: int, has_lora: bool = False
    ) -> None:
        self.capacity = capacity
        self.calls: list[bytes] = []
        # After how many calls, what changes which buffer, and that buffer's rows.
        self.breaks: list[tuple[int, Change, int, int]] = []
        self.batch = _stand_in(other_tables, has_lora)
        self.buffers: list[Tensor] = []
        self._spare: dict[tuple[int, int], list[Tensor]] = defaultdict(list)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **kwargs or {}), func.__name__
        is_view = name == "__getitem__" and isinstance(args[1], int | slice)
        makes_tensor = isinstance(result, Tensor) and not (is_view or name == "empty")
        if makes_tensor or name == "__setitem__":
            raise RuntimeError(f"torch's {name} cannot be recorded: a pass may use only ops")
        return result

    def empty(self, rows: int, width: int) -> Tensor:
        """A buffer is reused once the pass drops it, which keeps the working set in cache."""
        spare = self._spare[rows, width]
        if not spare:
            self.buffers.append(torch.empty(self.capacity[rows - 1], width, dtype=torch.float32))
            spare.append(self.buffers[-1])
        buffer = spare.pop()
        view = buffer[:rows]
        weakref.finalize(view, spare.append, buffer)
        return view


class Recording:
    """A recorded pass, which replays for any batch within its capacity."""

    def __init__(self, recorder: Recorder, results: list[Tensor]) -> None:
        self.capacity = recorder.capacity
        self._other_tables = len(recorder.batch.others)
        self._buffers = recorder.buffers
        by_address = {buffer.data_ptr(): buffer for buffer in self._buffers}
        self._results = [by_address[result.data_ptr()] for result in results]
        self._breaks = [
            (count, change, by_address[address], rows - 1)
            for count, change, address, rows in recorder.breaks
        ]
        self._calls = join_calls(recorder.calls)
        self._length_index = self._calls["rows"].astype(np.intp) - 1
        self._lengths: tuple[int, ...] = ()
        self._views: list[Tensor] = []
        # Which words of the calls hold the address of which of the batch's tensors.
        self._words = self._calls.view(np.uintp).reshape(len(self._calls), -1)
        pointers = self._words[:, : len(POINTERS)]
        self._inputs: list[tuple[int, int]] = []
        places: list[tuple[int, int]] = []
        for table in range(1 + self._other_tables):
            for field, part in enumerate(recorder.batch.for_table(table)):
                if isinstance(part, Tensor) and (uses := pointers == part.data_ptr()).any():
                    flat = np.ravel_multi_index(uses.nonzero(), self._words.shape)
                    places += [(place, len(self._inputs)) for place in flat]
                    self._inputs.append((table, field))
        self._places, self._sources = np.array(places, np.intp).reshape(-1, 2).T.copy()

    def fits(self, batch: Batch) -> bool:
        sizes = zip(lengths_of(batch), self.capacity, strict=True)
        return len(batch.others) == self._other_tables and all(n <= held for n, held in sizes)

    def replay(self, batch: Batch, run: Callable[[Calls], None]) -> list[Tensor]:
        lengths = lengths_of(batch)
        if lengths != self._lengths:
            self._calls["rows"] = np.array(lengths)[self._length_index]
            self._lengths = lengths
            self._views = [result[: lengths[0]] for result in self._results]
        tables: tuple[Sequence[Any], ...] = (batch, *batch.others)
        addresses = [tables[table][field].data_ptr() for table, field in self._inputs]
        self._words.put(self._places, np.array(addresses, np.uintp)[self._sources])
        done = 0
        for count, change, buffer, length in self._breaks:
            run(self._calls[done:count])
            change(buffer[: lengths[length]])
            done = count
        run(self._calls[done:])
        return list(self._views)
