"""Compares the engine's throughput with and without LoRA adapters, on random weights."""

import argparse
import json
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from nereid.engine.core import Engine
from nereid.engine.startup import start_engine
from nereid.model.checkpoint import Checkpoint
from nereid.model.families.llama import llama
from nereid.model.weights.source import Stored, Weights
from nereid.options import Options
from nereid.settings import Settings

SIZE_NAMES = (
    *("hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "vocab_size"),
)
SIZES = {
    "tiny": (64, 96, 1, 4, 2, 300),
    "135M": (576, 1536, 30, 9, 3, 49152),  # SmolLM2's three
    "360M": (960, 2560, 32, 15, 5, 49152),
    "1.7B": (2048, 8192, 24, 32, 32, 49152),
    "8B": (4096, 14336, 32, 32, 8, 128256),  # Llama 3's
}
TARGET = 0.85


def noise(*shape: int, device: str = "cpu") -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=device).uniform_(-0.03, 0.03)


def save_adapter(folder: Path, tensors: dict[str, Tensor], rank: int) -> None:
    """Of every projection, as PEFT would save it."""
    own = {}
    for key, weight in tensors.items():
        if key.endswith("_proj.weight"):
            module = f"base_model.model.{key.removesuffix('.weight')}"
            own[f"{module}.lora_A.weight"] = noise(rank, weight.shape[1])
            own[f"{module}.lora_B.weight"] = noise(weight.shape[0], rank)
    folder.mkdir()
    save_file(own, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def start_engines(arguments: argparse.Namespace, folder: Path) -> tuple[Engine, Engine]:
    """One with no adapter, and one with adapters named 0, 1 and so on."""
    sizes = dict(zip(SIZE_NAMES, SIZES[arguments.size], strict=True))
    config = transformers.LlamaConfig(**sizes, max_position_embeddings=4096)
    with torch.device("meta"):
        shapes = transformers.LlamaForCausalLM(config).state_dict()
    tensors = {key: noise(*each.shape, device=arguments.device) for key, each in shapes.items()}
    for number in range(arguments.adapters):
        save_adapter(folder / str(number), tensors, arguments.rank)
    stored = [Stored(Path(), key, tuple(each.shape), each) for key, each in tensors.items()]

    def start(adapters: int) -> Engine:
        settings = Settings.from_environment(
            device=arguments.device,
            speculation="off",
            weight_cache="off",
            max_batch_size=arguments.streams,
            kv_cache_tokens=arguments.streams * (arguments.tokens_in + arguments.tokens_out + 32),
            lora=[f"{number}={folder / str(number)}" for number in range(adapters)],
            max_loras=arguments.adapters,
        )
        spec = llama(config)
        weights = Weights(stored, spec.names.prefix)
        return start_engine(
            settings, Checkpoint(Path(), spec, torch.bfloat16, weights, None, {}, frozenset())
        )

    return start(0), start(arguments.adapters)


def throughput(engine: Engine, adapters: int, arguments: argparse.Namespace) -> float:
    """New tokens a second, prompts included, with the streams spread over that many adapters."""
    prompts = torch.randint(engine.validator.vocab_size, (arguments.streams, arguments.tokens_in))
    started, tokens = time.perf_counter(), 0
    for number, prompt in enumerate(prompts.tolist()):
        name = str(number % adapters) if adapters else ""
        engine.submit(str(number), prompt, Options(max_tokens=arguments.tokens_out, lora_name=name))
    while engine.busy:
        tokens += sum(len(output.ids) for output in engine.step())
    assert tokens == arguments.streams * arguments.tokens_out
    return tokens / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="NEREID_* variables apply.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--size", choices=SIZES, help="Default: 135M on a CPU, or else 8B.")
    counts = {"streams": 16, "adapters": 8, "rank": 16, "tokens-in": 32, "tokens-out": 64}
    for name, default in (counts | {"rounds": 5}).items():
        parser.add_argument(f"--{name}", type=int, default=default, help="Default: %(default)s.")
    arguments = parser.parse_args()
    arguments.size = arguments.size or ("135M" if arguments.device == "cpu" else "8B")

    with TemporaryDirectory() as folder:
        plain, adapted = start_engines(arguments, Path(folder))
        cases = {
            "a server with no adapter": (plain, 0),
            "the base model, beside idle adapters": (adapted, 0),
            "1 adapter": (adapted, 1),
            f"{arguments.adapters} adapters (target {TARGET}x)": (adapted, arguments.adapters),
        }
        # The cases take turns, so that a change in the machine's speed reaches all of them.
        rounds = [
            [throughput(*case, arguments) for case in cases.values()]
            for _ in range(arguments.rounds)
        ]
    print("{size} on {device}, {streams} streams, rank {rank}".format_map(vars(arguments)))
    for index, title in enumerate(cases):
        rate, ratio = median(x[index] for x in rounds), median(x[index] / x[0] for x in rounds)
        print(f"{title:40} {rate:9.1f} tokens/s  {ratio:.2f}x")


if __name__ == "__main__":
    main()
