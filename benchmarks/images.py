"""Times the first token about an image, against transformers: `python benchmarks/images.py`.

Both sides start from the file's bytes. It also times a second question about the same image, and a
stream beside an image that is being encoded.
"""

import argparse
import io
import itertools
import time
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from PIL import Image, ImageDraw

from nereid.engine.core import Engine
from nereid.engine.startup import start_engine
from nereid.model.checkpoint import open_model
from nereid.options import Options
from nereid.settings import Settings
from nereid.text.images import read_images

QUESTIONS = "What is in this image?", "What color is the background?"
TOKENS = 12  # that are compared
STREAM_SECONDS = 3


def photo(number: int) -> bytes:
    image = Image.new("RGB", (640, 480), "white")
    ImageDraw.Draw(image).ellipse((200 + number, 120, 440, 360), "red")
    image.save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def messages(question: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]


class FirstToken:
    """A streamer for `generate`, which passes it the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, ids: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def ask_transformers(model: Any, processor: Any, file: bytes) -> tuple[float, list[int]]:
    started, streamer = time.perf_counter(), FirstToken()
    text = processor.apply_chat_template(messages(QUESTIONS[0]), add_generation_prompt=True)
    images = [Image.open(io.BytesIO(file))]
    inputs = processor(text=text, images=images, return_tensors="pt").to(model.device)
    made = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False, streamer=streamer)
    return streamer.times[1] - started, made[0, inputs["input_ids"].shape[1] :].tolist()


def submit(engine: Engine, settings: Settings, file: bytes, question: str) -> None:
    assert engine.tokenizer
    images = read_images([file], settings)
    prompt = engine.tokenizer.encode(messages(question), images=images)
    engine.submit("image", prompt, Options(max_tokens=TOKENS, temperature=0), images=images)


def ask(engine: Engine, settings: Settings, file: bytes, question: str) -> tuple[float, list[int]]:
    started, first, tokens = time.perf_counter(), 0.0, list[int]()
    submit(engine, settings, file, question)
    while engine.busy:
        tokens += [token for output in engine.step() for token in output.ids]
        first = first or (time.perf_counter() if tokens else 0)
    return first - started, tokens


def stream_times(engine: Engine) -> Iterator[float]:
    """When the stream's tokens come, until the time is up or the image has its answer."""
    end = time.perf_counter() + STREAM_SECONDS
    while (now := time.perf_counter()) < end:
        makers = {output.request_id for output in engine.step() if output.ids}
        if "stream" in makers:
            yield now
        if "image" in makers:
            return


def report_stream(engine: Engine, name: str) -> None:
    engine.submit("stream", [100] * 8, Options(ignore_eos=True, speculation="off"))
    gaps = [later - earlier for earlier, later in itertools.pairwise(stream_times(engine))]
    engine.cancel("stream")
    print(f"a stream {name}: {len(gaps) / sum(gaps):.1f} tokens/s, longest gap {max(gaps):.3f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="NEREID_* variables apply.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=1, help="The best counts. A GPU needs 3.")
    given = parser.parse_args()
    settings = Settings.from_environment(model=given.model, dtype=given.dtype, kv_cache_tokens=8192)
    engine = start_engine(settings, open_model(settings))
    processor = transformers.AutoProcessor.from_pretrained(given.model)
    model = transformers.AutoModelForImageTextToText.from_pretrained(given.model, dtype=given.dtype)
    model.to("cuda" if torch.cuda.is_available() and settings.device != "cpu" else "cpu")
    model.generate(torch.tensor([[100] * 8], device=model.device), max_new_tokens=2)

    rounds = []
    for file in map(photo, range(given.rounds)):
        theirs, expected = ask_transformers(model, processor, file)
        (first, tokens), (second, _) = (ask(engine, settings, file, each) for each in QUESTIONS)
        rounds.append((theirs, first, second))
        print(f"the same {len(expected)} tokens as transformers: {tokens == expected}")
    theirs, first, second = map(min, zip(*rounds, strict=True))
    print(f"first token: transformers {theirs:.3f} s, Nereid {first:.3f} s ({theirs / first:.2f}x)")
    print(f"a second question: {second:.3f} s ({first / second:.1f}x sooner)")

    report_stream(engine, "alone")
    submit(engine, settings, photo(given.rounds), QUESTIONS[0])
    report_stream(engine, "beside an image")
    engine.cancel("image")


if __name__ == "__main__":
    main()
