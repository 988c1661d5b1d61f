"""The engine at the lower bounds, against the current transformers: `make oldest`."""

import pickle
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from nereid import InvalidRequest, StartupError
from nereid.model.families import FAMILIES
from support import gguf_conversions, gguf_files
from support.images import RECIPES, check_reply, noise, save_tiny_vision, saved, turn
from support.models import edit_json, greedy, random_ids, save_tiny
from support.server import ROOT, clean_environment

OLDEST = ROOT / ".oldest"
pytestmark = pytest.mark.skipif(not OLDEST.exists(), reason="`make oldest` installs what it needs")
PROMPT, TOKENS = random_ids(40), 6
OPTIONS = {"max_tokens": TOKENS, "ignore_eos": True, "num_top_log_probs": 20}
OPTIONS |= {"return_log_probs": True}
# Phi-3 is of no family, and so runs as transformers' own modules.
TEXT_CASES = [*FAMILIES, "phi3", "llama.gguf", "gemma4_text.gguf"]
IMAGE_CASES = [f"{family}, an image" for family in RECIPES]
# How the names of the cases begin that the oldest transformers must refuse.
NEED_NEWER = ("qwen3_vl", "qwen3_next", "qwen3_5", "gemma4", "nemotron_h", "ministral3", "phi3")
NEED_NEWER += ("mistral3",)  # its text model here is a ministral3
UPGRADE = "upgrade transformers"


class Case(NamedTuple):
    request: tuple  # the model's path, the prompt and the options
    expected: tuple  # as `check_reply` takes it


class Run(NamedTuple):
    answers: dict
    log: str


def text_case(folder, name):
    family = name.removesuffix(".gguf")
    model, path = save_tiny(folder, family, pad_token_id=0), folder
    if name == "llama.gguf":
        path = gguf_files.write(folder / name, *gguf_files.converted(folder, model.config))
    elif name == "gemma4_text.gguf":
        state = gguf_conversions.state_of(model)
        converted = gguf_conversions.convert(folder, model.config, state)
        path = gguf_files.write(folder / name, *converted)
    elif name == "nemotron_h":  # NVIDIA's checkpoints offer code, which a family never runs
        edit_json(folder / "config.json", auto_map={"AutoConfig": "configuration.Config"})
    tokens = greedy(model, PROMPT, TOKENS, eos_token_id=None)
    logits = model(torch.tensor([PROMPT + tokens[:-1]])).logits[0, -TOKENS:]
    return Case((str(path), PROMPT, OPTIONS), (PROMPT, tokens, logits.log_softmax(-1).numpy()))


def image_case(folder, name):
    truth = save_tiny_vision(folder, name.partition(",")[0])
    chat, image = [turn(None, "what is in this image.")], noise(60, 25, seed=3)
    request = str(folder), chat, OPTIONS | {"images": [saved(image)]}
    return Case(request, truth.reply(chat, [image], TOKENS))


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    makers = dict.fromkeys(TEXT_CASES, text_case) | dict.fromkeys(IMAGE_CASES, image_case)
    with torch.no_grad():
        return {name: make(tmp_path_factory.mktemp("model"), name) for name, make in makers.items()}


def run(cases, **variables):
    done = subprocess.run(
        [OLDEST / "bin/python", Path(__file__).with_name("answer.py")],
        input=pickle.dumps({name: case.request for name, case in cases.items()}),
        env=clean_environment(**variables),
        capture_output=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr.decode()
    return Run(pickle.loads(done.stdout), done.stderr.decode())


@pytest.fixture(scope="module")
def oldest(cases):
    return run(cases)


@pytest.fixture(scope="module")
def complete(cases):
    """The oldest transformers that has every family, over the oldest of the other packages."""
    return run(cases, PYTHONPATH=str(OLDEST / "complete"))


def check(answer, case):
    assert not isinstance(answer, Exception), answer
    check_reply(answer, case.expected, tolerance=5e-4)


@pytest.mark.parametrize("name", [name for name in TEXT_CASES if not name.startswith(NEED_NEWER)])
def test_the_oldest_transformers_gives_the_same_replies(name, cases, oldest):
    check(oldest.answers[name], cases[name])


@pytest.mark.parametrize("name", [name for name in TEXT_CASES if name.startswith(NEED_NEWER)])
def test_a_model_that_it_lacks_is_refused_with_advice_to_upgrade(name, oldest):
    assert isinstance(oldest.answers[name], StartupError)
    assert UPGRADE in str(oldest.answers[name])


def test_it_serves_no_images_and_the_log_says_to_upgrade(oldest):
    names = [name for name in IMAGE_CASES if not name.startswith(NEED_NEWER)]
    assert {type(oldest.answers[name]) for name in names} == {InvalidRequest}
    warnings = [line for line in oldest.log.splitlines() if "no images" in line]
    assert sum(UPGRADE in line for line in warnings) == len(names)


def test_transformers_5_0_runs_another_architecture_and_reads_later_configs(cases):
    chosen = {name: cases[name] for name in ("phi3", "qwen3_moe", "qwen3_vl_moe", "ministral3")}
    answers = run(chosen, PYTHONPATH=str(OLDEST / "version-5")).answers
    for name, case in chosen.items():
        check(answers[name], case)


@pytest.mark.parametrize("name", TEXT_CASES + IMAGE_CASES)
def test_the_first_transformers_with_every_family_gives_the_same_replies(name, cases, complete):
    check(complete.answers[name], cases[name])
