"""Writes a corpus, trains each kind of drafter on it, and tries them on held-out prompts."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

import safetensors.torch
import torch
from msgspec import structs
from tqdm import tqdm

from nereid import devices
from nereid.engine.core import Engine
from nereid.engine.speculation.drafter import LevelDrafter
from nereid.engine.startup import start_engine
from nereid.errors import StartupError
from nereid.model.checkpoint import Checkpoint, open_model
from nereid.model.eagle import usual_taps
from nereid.model.module_loader import keep_decoder_tensors
from nereid.options import Options, PromptOptions
from nereid.settings import Settings
from nereid.text.tokenizer import Tokenizer
from nereid.training import eagle, heads
from nereid.training.bigram import Bigram
from nereid.training.corpus import (
    StateRecorder,
    Transcript,
    commonest_tokens,
    run_all,
    write_corpus,
)
from nereid.training.fitting import fit
from nereid.training.prompts import Prompt
from nereid.training.student import Student, Teacher

STUDENTS: dict[str, Callable[[Teacher], Student]] = {
    "medusa": heads.MedusaStudent,
    "eagle": eagle.EagleStudent,
    "eagle3": eagle.Eagle3Student,
    "redrafter": heads.ReDrafterStudent,
}
SHORT_VOCABULARY = 8192
PROMPT_TOKENS = 512
HELD_OUT_TOKENS = 64
HELD_OUT_NODES = 11


def distil(
    settings: Settings,
    folders: dict[str, Path],
    prompts: tuple[list[Prompt], list[Prompt]],
    tokens: int,
    epochs: int,
) -> Iterator[tuple[str, float]]:
    """Gives the tokens a step on the held-out prompts: of a bigram table, then of each kind."""
    settings = structs.replace(settings, speculation="draft", draft_model=None, draft_length=None)
    checkpoint = open_model(settings)
    checkpoint.require_family("a trained drafter")
    training, held_out = (_encode(checkpoint, each) for each in prompts)
    layers = len(checkpoint.spec.layers)
    taps = tuple(max(0, min(tap, layers - 1)) for tap in usual_taps(layers))
    recorder = StateRecorder(taps if "eagle3" in folders else ())
    write_corpus(_engine(settings, recorder), training, tokens)
    if not recorder.texts:
        raise StartupError("the model ended every reply at once, so there is no text to learn from")
    yield "bigram", _tokens_a_step(_engine(settings, Bigram(recorder.texts)), held_out, "bigram")

    device = devices.open_device(settings).torch
    teacher = make_teacher(checkpoint, recorder.texts, recorder.taps, device)
    for kind, folder in folders.items():
        torch.manual_seed(0)
        with device:
            student = STUDENTS[kind](teacher)
        fit(student, teacher, recorder.texts, epochs, f"Training {kind}")
        save(student, folder, checkpoint.dtype)
        served = structs.replace(
            settings, speculation=kind.removesuffix("3"), draft_model=str(folder)
        )
        yield kind, _tokens_a_step(_engine(served, None), held_out, kind)


def make_teacher(
    checkpoint: Checkpoint, texts: list[Transcript], taps: tuple[int, ...], device: torch.device
) -> Teacher:
    spec, weights = checkpoint.spec, checkpoint.weights
    keep_decoder_tensors(weights, spec)

    def table(module: str) -> torch.Tensor:
        return (
            weights.take(f"{module}.weight", spec.vocab_size, spec.hidden_size).to(device).float()
        )

    embedding = table(spec.names.embedding)
    head = table("lm_head") if "lm_head.weight" in weights else embedding
    vocabulary = torch.tensor(commonest_tokens(texts, SHORT_VOCABULARY), device=device)
    sample = torch.cat([text.states[text.prompt_length - 1 :] for text in texts[:64]])
    sizes = sample.to(device).float().square().mean(0).sqrt()
    return Teacher(spec, embedding, head, taps, vocabulary, sizes)


def save(student: Student, folder: Path, dtype: torch.dtype) -> None:
    tensors = {
        name: tensor.to("cpu", dtype if tensor.is_floating_point() else tensor.dtype).contiguous()
        for name, tensor in student.tensors().items()
    }
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(student.config(), indent=2) + "\n")


def _encode(checkpoint: Checkpoint, prompts: list[Prompt]) -> list[list[int]]:
    if checkpoint.tokenizer is None:
        raise StartupError("the model has no tokenizer files")
    tokenizer, is_chat = Tokenizer(checkpoint.tokenizer), checkpoint.tokenizer.chat_template
    how = PromptOptions(truncate=min(PROMPT_TOKENS, checkpoint.spec.context_length // 2))
    return [
        tokenizer.encode(
            [{"role": "user", "content": p}] if is_chat and isinstance(p, str) else p, how
        )
        for p in prompts
    ]


def _engine(settings: Settings, drafter: LevelDrafter | None) -> Engine:
    return start_engine(settings, open_model(settings), drafter)


def _tokens_a_step(engine: Engine, prompts: list[list[int]], name: str) -> float:
    options = Options(
        max_tokens=HELD_OUT_TOKENS, temperature=0, beam_width=1, draft_length=HELD_OUT_NODES
    )
    tokens = steps = 0
    with tqdm(desc=f"Trying {name}", total=len(prompts), unit="prompt") as progress:
        for output in run_all(engine, ((prompt, options) for prompt in prompts)):
            tokens += len(output.ids)
            if output.details:
                steps += output.details.num_steps
                progress.update()
    return tokens / steps
