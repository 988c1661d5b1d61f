"""Time and memory at the usual load and at ten times that: `python benchmarks/scaling.py`.

The model is replaced by one that takes no time, so that all of it is scheduling and bookkeeping.
"""

import argparse
import random
import time
import tracemalloc
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from nereid.engine.core import Engine
from nereid.engine.runners.batches import make_batch
from nereid.engine.sequence import Segment
from nereid.engine.startup import start_engine
from nereid.model.checkpoint import open_model
from nereid.options import Options
from nereid.processes import collect_garbage_seldom
from nereid.settings import Settings

USUAL_STREAMS, USUAL_QUEUE, USUAL_PROMPT, REPLY = 32, 300, 800, 64


def idle_engine(model: str, scale: int) -> Engine:
    streams, queue = scale * USUAL_STREAMS, scale * USUAL_QUEUE
    settings = Settings(
        model=model, max_batch_size=streams, max_queue=queue, kv_cache_tokens=512 * streams
    )
    engine = start_engine(settings, open_model(settings))

    def submit(segments: list[Segment]) -> list[Tensor]:
        make_batch(segments, Tensor().device)
        return []

    def logits(rows: Sequence[int]) -> NDArray[np.float32]:
        return np.zeros((len(rows), 8), np.float32)

    vars(engine.runner).update(submit=submit, logits=logits)
    collect_garbage_seldom()
    return engine


def run(engine: Engine, scale: int) -> int:
    """Runs a full batch and a full queue to the end, and returns how many tokens were made."""
    longest = min(scale * USUAL_PROMPT, engine.validator.context_length - REPLY)
    lengths = [longest] + [128] * (scale * (USUAL_STREAMS + USUAL_QUEUE) - 1)
    options, made = Options(max_tokens=REPLY, ignore_eos=True, speculation="off"), 0
    for index, length in enumerate(lengths):
        engine.submit(str(index), random.choices(range(1000), k=length), options)
    while engine.busy:
        made += sum(len(output.ids) for output in engine.step())
    return made


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    print("| streams | queued | µs a token | peak kB a request |\n| ---: | ---: | ---: | ---: |")
    for scale in (1, 10):
        engine = idle_engine(model, scale)
        started = time.process_time()
        each = 1e6 / run(engine, scale) * (time.process_time() - started)
        tracemalloc.start()
        run(engine, scale)
        peak = tracemalloc.get_traced_memory()[1] / scale / (USUAL_STREAMS + USUAL_QUEUE)
        tracemalloc.stop()
        print(
            f"| {scale * USUAL_STREAMS} | {scale * USUAL_QUEUE} | {each:.1f} | {peak / 1e3:.1f} |"
        )


if __name__ == "__main__":
    main()
