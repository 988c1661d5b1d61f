"""How the client cuts prompts to embed into requests."""

from types import SimpleNamespace

import numpy as np
import pytest

from nereid_client import DeadlineExceeded, embeddings


def test_batches_of_embeddings_share_one_deadline(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(embeddings, "time", clock)
    requests = embeddings.requests_for(["a"] * 200, {"deadline_ms": 1000})
    for seconds, left in ((0, 1000), (0.75, 250)):
        clock.monotonic = lambda now=seconds: now
        assert set(np.frombuffer(next(requests).raw_input_contents[-1], np.int32)) == {left}
    clock.monotonic = lambda: 1
    with pytest.raises(DeadlineExceeded):
        next(requests)
