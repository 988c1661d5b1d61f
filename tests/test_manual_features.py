"""The tables of docs/models.md: a feature works where they say, and is refused by name elsewhere.

The models are tiny and random, and the accelerators are stand-ins. Nothing here checks tool calls
or replicas, which need a server, or that fp8 works, which needs a newer card than CUDA's stand-in.
"""

import fnmatch
import json
import os
import re
import shutil
import sys
from functools import cache, cached_property, partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from nereid import LLM, InvalidRequest, StartupError
from nereid.devices import ACCELERATORS, open_device
from nereid.model.checkpoint import open_checkpoint
from nereid.model.families import FAMILIES, PLAIN_FAMILIES
from nereid.model.families.vision import VISION
from nereid.model.shard import WHOLE, Shard
from nereid.model.weights.policy import PlacementPolicy
from nereid.settings import Settings
from standins import streamed
from support.images import noise, save_tiny_vision
from support.loras import save_lora
from support.manual import ROOT
from support.models import edit_json, greedy, random_ids, save_tiny, user
from support.mtp import add_mtp

PAGE = (ROOT / "docs/models.md").read_text()
OTHER_ARCHITECTURES = ["olmo2", "opt"]
MODELS = [*FAMILIES, *OTHER_ARCHITECTURES]
ONE_OF_EACH_KIND = ["llama", "qwen3_5", "olmo2"]  # attention only, recurrent, and of no family
PROMPT = random_ids(10) * 7  # over a page of any device, and with repeats for n-grams to find
SHORT = {"max_tokens": 4, "ignore_eos": True, "return_log_probs": True}
SMALL = {"kv_cache_tokens": 256, "context_length": 128, "max_batch_size": 4, "warmup_seconds": 0}
HIDDEN = 48


def table(first_heading):
    lines = re.search(rf"^\| {first_heading} .*\n.*\n((?:\|.*\n)+)", PAGE, re.M)[1].splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def quoted(text):
    return re.findall(r"`(.*?)`", text)


NOTES = {name: note for names, note in table("`model_type`") for name in quoted(names)}
# By feature, its cells for models and for devices. What follows a semicolon is a remark.
ROWS = {
    feature.strip("`"): [cell.partition(";")[0] for cell in cells]
    for features, *cells in table("feature")
    for feature in features.split(", ")
}


def models_with(feature):
    cell = ROWS[feature][0]
    named = {model for pattern in quoted(cell) for model in fnmatch.filter(MODELS, pattern)}
    if cell.startswith("`"):
        return named
    if cell.startswith("not recurrent ones"):
        return {x for x in MODELS if not NOTES.get(x, "").startswith("Recurrent")} - named
    return {"all": MODELS, "the families": FAMILIES}[cell]


def devices_with(feature):
    every = {"cpu", *ACCELERATORS}
    meanings = {"all": every, "not Tenstorrent": every - {"tt"}, "CUDA from sm_89": set()}
    return meanings[ROWS[feature][1]]


class Sample:
    """A checkpoint with every part that its family can have, and transformers' model of it."""

    def __init__(self, folder, family):
        self.folder = folder
        if family in VISION:
            self.model = save_tiny_vision(folder, family).model
        else:
            self.model = save_tiny(folder, family)
        if open_checkpoint(str(folder)).spec.mtp:
            add_mtp(folder, self.model)

    @cached_property
    def expected(self):
        return greedy(self.model, PROMPT, 4, eos_token_id=None)


class Trial:
    """Each method uses a feature with one model on one device, and checks that it took effect."""

    def __init__(self, sample, device, scratch):
        self.sample, self.device, self.scratch = sample, device, scratch

    def llm(self, folder=None, **settings):
        settings = SMALL | {"device": self.device, "speculation": "off"} | settings
        return LLM(str(folder or self.sample.folder), **settings)

    def batching(self):
        _, reply = self.llm().generate_many([PROMPT[:3], PROMPT], **SHORT)
        assert reply.token_ids == self.sample.expected

    def sampling(self):
        requests = [(PROMPT, {"seed": seed}) for seed in (1, 1, 2)]
        first, same, other = self.llm().generate_many(requests, **SHORT, temperature=9.0)
        assert first.token_ids == same.token_ids != other.token_ids

    def grammar(self):
        guide = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "[a-z]{3}"}
        assert re.fullmatch("[a-z]{3}", self.llm().generate(PROMPT, **guide).text)

    def prefix_cache(self):
        llm = self.llm()
        _, again = (llm.generate(PROMPT, **SHORT) for _ in range(2))
        assert again.cached_tokens
        assert again.token_ids == self.sample.expected

    def two_sequences(self, **options):
        reply = self.llm().generate(PROMPT, **SHORT, num_return_sequences=2, **options)
        assert reply.token_ids != reply.others[0].token_ids

    def prompt_scores(self):
        reply = self.llm().generate(PROMPT, **SHORT, return_prompt_log_probs=True)
        assert len(reply.prompt_log_probs) == len(PROMPT)

    def embeddings(self):
        assert np.linalg.norm(self.llm().embed([PROMPT], normalize=True)) == pytest.approx(1)

    def rounded(self, folder=None, **settings):
        rounded = self.llm(folder, **settings).generate(PROMPT, **SHORT).log_probs
        assert np.isfinite(rounded).all()
        assert rounded != self.llm().generate(PROMPT, **SHORT).log_probs

    def quantized_file(self):
        """The output projections of attention become fp8."""
        folder = shutil.copytree(self.sample.folder, self.scratch / "fp8")
        tensors = load_file(self.sample.folder / "model.safetensors")
        for name in [*tensors]:
            is_output = re.search(
                r"(attn|attention|mixer)\.(o_proj|out_proj|c_proj|dense)\.w", name
            )
            if is_output and not re.search("vision|visual", name):
                tensors[name] = tensors[name].to(torch.float8_e4m3fn)
                tensors[f"{name}_scale_inv"] = torch.ones(1)
        save_file(tensors, folder / "model.safetensors")
        edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
        self.rounded(folder)

    def live_update(self):
        llm = self.llm()
        llm.update_weights(self.sample.folder)
        reply = llm.generate(PROMPT, **SHORT)
        assert (reply.weights_version, reply.token_ids) == (1, self.sample.expected)

    def ngrams(self):
        llm, biased = self.llm(speculation="ngram"), {"logit_bias_ids": PROMPT[:1]}
        reply = llm.generate(PROMPT, **SHORT, **biased, logit_bias_weights=[1000.0])
        assert reply.details.num_drafted_tokens

    def drafter(self, speculation, **settings):
        reply = self.llm(speculation=speculation, **settings).generate(PROMPT, **SHORT)
        assert reply.details.num_drafted_tokens
        assert reply.token_ids == self.sample.expected

    def draft_model(self):
        self.drafter("draft", draft_model=str(self.sample.folder))

    def heads(self, kind):
        config, shapes = head_layouts(self.sample.model.config.get_text_config().vocab_size)[kind]
        (self.scratch / "config.json").write_text(json.dumps(config))
        tensors = {name: torch.randn(shape) * 0.2 for name, shape in shapes.items()}
        save_file(tensors, self.scratch / "model.safetensors")
        self.drafter(kind, draft_model=str(self.scratch))

    def lora(self):
        # The projection of queries, or the one that holds it, by its name in each family.
        modules = r"(?!.*(vision|visual)).*\.(q_proj|q_b_proj|c_attn|query_key_value)"
        merged = save_lora(self.scratch, self.sample.model, target_modules=modules)
        reply = self.llm(lora={"own": self.scratch}).generate(PROMPT, **SHORT, lora_name="own")
        assert reply.token_ids == greedy(merged, PROMPT, 4, eos_token_id=None)

    def images(self):
        requests = [(user("a"), {"images": [noise(16, 16, seed)]}) for seed in (0, 1)]
        first, second = self.llm().generate_many(requests, **SHORT)
        assert first.log_probs != second.log_probs

    def tensor_parallel(self):
        """Only plans a rank's load, as real ranks are processes that take long to start."""
        device = open_device(Settings(device=self.device, tensor_parallel=2), ranks=2)
        checkpoint, ops = open_checkpoint(str(self.sample.folder)), device.ops(torch.float32)
        whole, part = (
            checkpoint.plan(ops, PlacementPolicy(ops), shard) for shard in (WHOLE, Shard(1, 2))
        )
        assert part.sizes()[ops] < whole.sizes()[ops]

    def attention_window(self):
        reply = self.llm(attention_window=64).generate(PROMPT * 2, **SHORT)
        assert len(reply.token_ids) == 4


def head_layouts(vocabulary):
    """The config and the tensors' shapes of the smallest drafter of each kind."""
    square, doubled = (HIDDEN, HIDDEN), 2 * HIDDEN
    medusa = {"medusa_num_heads": 1, "medusa_num_layers": 1}
    medusa_shapes = {"0.0.linear.weight": square, "0.0.linear.bias": HIDDEN}
    eagle = {"hidden_size": HIDDEN, "intermediate_size": HIDDEN, "vocab_size": vocabulary}
    eagle |= {"num_attention_heads": 3, "num_hidden_layers": 1, "bias": False}
    eagle_shapes = {f"layers.0.self_attn.{name}_proj.weight": square for name in "qkvo"}
    eagle_shapes |= {f"layers.0.mlp.{name}_proj.weight": square for name in ("gate", "up", "down")}
    eagle_shapes |= {"layers.0.post_attention_layernorm.weight": HIDDEN}
    eagle_shapes |= {"fc.weight": (HIDDEN, doubled)}
    redrafter = {"model_type": "recurrent_drafting_drafter", "rnn": False}
    redrafter |= {"exit_dim": doubled, "num_draft_layers": 0}
    return {
        "medusa": (medusa, medusa_shapes),
        "eagle": (eagle, eagle_shapes),
        "redrafter": (redrafter, {"lm_head.0.weight": (vocabulary, doubled)}),
    }


# How to try each feature, and a pattern of the words that name it in a refusal.
FEATURES = {
    "batching": (Trial.batching, None),
    "sampling": (Trial.sampling, None),
    "grammars": (Trial.grammar, None),
    "prefix cache": (Trial.prefix_cache, None),
    "beams": (partial(Trial.two_sequences, beam_width=2), "beam_width"),
    "several samples": (partial(Trial.two_sequences, temperature=9.0, seed=1), "num_return_seq"),
    "prompt scores": (Trial.prompt_scores, "return_prompt_log_probs"),
    "embeddings": (Trial.embeddings, "embed"),
    "--quantize int8": (partial(Trial.rounded, quantize="int8"), "--quantize"),
    "--quantize int4": (partial(Trial.rounded, quantize="int4"), "--quantize"),
    "--quantize fp8": (partial(Trial.rounded, quantize="fp8"), "fp8"),
    "quantized files": (Trial.quantized_file, "quantized"),
    "int8 KV": (partial(Trial.rounded, kv_precision="int8"), "--kv-precision"),
    "live updates": (Trial.live_update, "replace its weights"),
    "n-gram speculation": (Trial.ngrams, "--speculation"),
    "draft models": (Trial.draft_model, "--draft-model"),
    "Medusa": (partial(Trial.heads, kind="medusa"), "medusa|--draft-model"),
    "EAGLE": (partial(Trial.heads, kind="eagle"), "eagle|--draft-model"),
    "ReDrafter": (partial(Trial.heads, kind="redrafter"), "redrafter|--draft-model"),
    "LoRA adapters": (Trial.lora, "LoRA"),
    "multi-token prediction": (partial(Trial.drafter, speculation="mtp"), "--speculation mtp"),
    "images": (Trial.images, "images"),
    "--tensor-parallel": (Trial.tensor_parallel, "--tensor-parallel"),
    "--attention-window": (Trial.attention_window, "--attention-window"),
}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return cache(lambda family: Sample(tmp_path_factory.mktemp(family), family))


@pytest.fixture(params=ACCELERATORS)
def accelerator(request, monkeypatch):
    kind, standins = request.param, ROOT / "tests/standins"
    monkeypatch.setattr(os, "environ", os.environ.copy())
    if kind == "hpu":
        monkeypatch.syspath_prepend(standins / "gaudi")
        monkeypatch.setattr(ACCELERATORS[kind], "kind", "cpu")
        os.environ["PT_HPU_LAZY_MODE"] = "1"  # which needs no torch.compile
    elif kind == "tt":
        monkeypatch.syspath_prepend(standins / "tenstorrent")
        os.environ["TT_VISIBLE_DEVICES"] = "0,1"
    else:
        streamed.install(monkeypatch, kind, count=2)
    yield kind
    for name in [x for x in sys.modules if re.match(r"(habana_frameworks|ttnn|models)\b", x)]:
        del sys.modules[name]


def check(feature, trial, model):
    use, name = FEATURES[feature]
    if model in models_with(feature) and trial.device in devices_with(feature):
        use(trial)
    else:
        with pytest.raises((StartupError, InvalidRequest), match=name):
            use(trial)


def test_the_page_has_every_family_and_each_of_its_features_is_tried():
    assert set(NOTES) == set(FAMILIES)
    assert tuple(quoted(re.search("Tenstorrent runs only .*", PAGE)[0])) == PLAIN_FAMILIES
    assert set(ROWS) == {*FEATURES, "tool calls", "replicas"}


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("model", ONE_OF_EACH_KIND)
def test_each_kind_of_model_on_the_cpu(model, feature, samples, tmp_path):
    check(feature, Trial(samples(model), "cpu", tmp_path), model)


@pytest.mark.long
@pytest.mark.parametrize("feature", [name for name in FEATURES if ROWS[name][0] != "all"])
@pytest.mark.parametrize("model", [name for name in MODELS if name not in ONE_OF_EACH_KIND])
def test_the_features_that_depend_on_the_model(model, feature, samples, tmp_path):
    check(feature, Trial(samples(model), "cpu", tmp_path), model)


@pytest.mark.long
@pytest.mark.parametrize("feature", FEATURES)
def test_an_accelerator(accelerator, feature, samples, tmp_path):
    """With a model that has the feature, if the device can run one."""
    model = "llama" if accelerator == "tt" or "llama" in models_with(feature) else "qwen3_5"
    check(feature, Trial(samples(model), accelerator, tmp_path), model)
