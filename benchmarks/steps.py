"""Times the decoder's steps alone, without Triton or sampling: `python benchmarks/steps.py`."""

import argparse
import time

from nereid.engine.sequence import Segment
from nereid.engine.startup import start_engine
from nereid.model.checkpoint import open_checkpoint
from nereid.ops.interface import PAGE_SIZE
from nereid.settings import Settings

# Sequences, new tokens in each, and tokens that each has cached.
SHAPES = [(1, 1, 128), (1, 1, 2000), (8, 1, 128), (32, 1, 200), (1, 256, 0), (1, 256, 1792)]
ROUNDS = 15


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="NEREID_* variables apply.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    settings = Settings.from_environment(model=parser.parse_args().model, kv_cache_tokens=8192)
    engine = start_engine(settings, open_checkpoint(settings.model, settings.revision))
    runner = engine.runner
    runner.cache.normal_()  # type: ignore[attr-defined]
    print("sequences  new  cached   best ms  median ms  tokens/s")
    for sequences, new, cached in SHAPES:
        if cached + new > engine.validator.context_length:
            continue
        pages = -(-(cached + new) // PAGE_SIZE)
        segments = [
            Segment(list(range(i * pages, (i + 1) * pages)), cached, [1] * new, output_rows=1)
            for i in range(sequences)
        ]
        times = []
        for _ in range(ROUNDS):
            started = time.perf_counter()
            runner.submit(segments)
            runner.logits(range(sequences))
            times.append(time.perf_counter() - started)
        best, median = min(times), sorted(times)[ROUNDS // 2]
        print(
            f"{sequences:9} {new:4} {cached:7} {best * 1000:9.1f} {median * 1000:10.1f} "
            f"{sequences * new / median:9.0f}"
        )


if __name__ == "__main__":
    main()
