"""`nereid`, on a device that computes nothing and whose every step takes 8 ms.

The engine drives it as it does a GPU: static shapes, packed rows, replayed graphs, sampling on the
device, and launch-ahead. `benchmarks/host.py` runs this file in place of the command.
"""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nereid.processes import start_module
from nereid.serving import link

STEP_SECONDS = 0.008
WORDS = 4096  # the vocabulary is " w0", " w1" and so on


def save_model(folder: Path) -> None:
    """A tiny Llama, whose weights are loaded and never used."""
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"▁w{n}": n for n in range(WORDS)}, unk_token="▁w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    words.decoder = tokenizers.decoders.Metaspace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=WORDS, num_hidden_layers=1, **sizes)
    transformers.logging.disable_progress_bar()
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def busy_seconds(folder: Path) -> NDArray[np.float64]:
    """The time for which the device has worked, as one number that processes share."""
    return np.memmap(
        folder / "busy", np.float64, "r+" if (folder / "busy").exists() else "w+", 0, 1
    )


def install(folder: Path) -> None:
    """Makes this process's engines run on the stand-in."""
    import torch

    from nereid import devices
    from nereid.devices.base import Work
    from nereid.devices.cpu import Cpu
    from nereid.engine.runners.static import StaticRunner
    from nereid.ops.interface import Ops

    busy, free_at, random = busy_seconds(folder), 0.0, np.random.default_rng(0)
    submit = StaticRunner.submit

    class StandIn(Cpu):
        prefers_static_shapes = True

        def ops(self, checkpoint_dtype: torch.dtype) -> Ops:
            ops = super().ops(checkpoint_dtype)
            ops.layout = "packed"
            return ops

        def record(self, work: Work, ops: Ops) -> Work:
            return lambda: None

        def download(self, source: torch.Tensor) -> Callable[[], NDArray[Any]]:
            """Any integers are tokens, chosen at random so that no drafter can guess them."""
            values, ready_at = source.numpy().copy(), free_at
            if not source.is_floating_point():
                values[...] = random.integers(WORDS, size=values.shape)

            def wait() -> NDArray[Any]:
                time.sleep(max(0, ready_at - time.monotonic()))
                return values

            return wait

    def launch(runner: StaticRunner, *arguments: Any) -> Any:
        nonlocal free_at
        states = submit(runner, *arguments)
        free_at = max(free_at, time.monotonic()) + STEP_SECONDS
        busy[0] += STEP_SECONDS
        return states

    torch.set_num_threads(1)
    vars(devices)["Cpu"] = StandIn
    StaticRunner.submit = launch  # type: ignore[assignment]


if __name__ == "__main__" and sys.argv[1] == "serve":
    from nereid.cli.main import main

    vars(link)["start_module"] = lambda _, *rest: start_module(Path(__file__).stem, *rest)
    sys.exit(main())
elif __name__ == "__main__":  # the engine's process, which the line above has started
    from nereid.serving import engine_process, engine_server

    install(Path(os.environ["NEREID_MODEL"]))
    engine_server.run_engine_server(engine_process.EngineWorker)
