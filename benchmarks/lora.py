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

from nereid.checkup.speed import RandomLlama, tensor_shapes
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


def noise(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16).uniform_(-0.03, 0.03)


def save_adapter(folder: Path, shapes: dict[str, torch.Size], rank: int) -> None:
    """Saves a random adapter of every projection, as PEFT would."""
    tensors = {}
    for name, shape in shapes.items():
        if name.endswith("_proj.weight"):
            module = f"base_model.model.{name.removesuffix('.weight')}"
            tensors[f"{module}.lora_A.weight"] = noise(rank, shape[1])
            tensors[f"{module}.lora_B.weight"] = noise(shape[0], rank)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def start_models(arguments: argparse.Namespace, folder: Path) -> tuple[RandomLlama, RandomLlama]:
    """Starts one model with no adapter, and one with adapters named 0, 1 and so on."""
    sizes = dict(zip(SIZE_NAMES, SIZES[arguments.size], strict=True))
    config = transformers.LlamaConfig(**sizes, max_position_embeddings=4096)
    shapes = tensor_shapes(config)
    for number in range(arguments.adapters):
        save_adapter(folder / str(number), shapes, arguments.rank)

    def start(adapters: int) -> RandomLlama:
        settings = Settings.from_environment(
            device=arguments.device,
            speculation="off",
            weight_cache="off",
            max_batch_size=arguments.streams,
            kv_cache_tokens=arguments.streams * (arguments.tokens_in + arguments.tokens_out + 32),
            lora=[f"{number}={folder / str(number)}" for number in range(adapters)],
            max_loras=arguments.adapters,
        )
        return RandomLlama(settings, config, torch.device(arguments.device))

    return start(0), start(arguments.adapters)


def throughput(model: RandomLlama, adapters: int, arguments: argparse.Namespace) -> float:
    """New tokens a second, prompts included, with the streams spread over that many adapters."""
    prompts = model.prompts(arguments.streams, arguments.tokens_in)
    started = time.perf_counter()
    times = model.arrivals(prompts, arguments.tokens_out, [*map(str, range(adapters))])
    return len(times) / (times[-1] - started)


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
        plain, adapted = start_models(arguments, Path(folder))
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
