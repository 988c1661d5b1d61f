"""A checkpoint's own layer for multi-token prediction, against transformers' modules.

Equal replies prove nothing about a drafter, so most of these look at the drafts themselves.
"""

import functools
import shutil

import pytest
import safetensors.torch
import torch

from nereid import LLM, InvalidRequest, StartupError
from support.drafts import check_confidences, record_drafts
from support.models import greedy, random_ids, save_tiny
from support.mtp import add_mtp, mtp_logits
from support.traffic import assert_alike, mixed_requests

FAMILIES = ["qwen3_5", "qwen3_5_moe_text", "glm4_moe", "deepseek_v3"]
DRAFTING = {"max_tokens": 6, "ignore_eos": True, "draft_length": 12}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder, transformers' model and its layer, for a family."""

    @functools.cache
    def save(family):
        folder = tmp_path_factory.mktemp("mtp")
        model = save_tiny(folder, family)
        return folder, model, add_mtp(folder, model)

    return save


class Drafts:
    """Serves with the layer, and keeps every draft that it makes."""

    def __init__(self, folder, model, layer, **settings):
        settings = {"kv_cache_tokens": 512, "max_prefill_tokens": 20} | settings
        self.llm = LLM(str(folder), speculation="mtp", **settings)
        self.model, self.layer, self._seen = model, layer, record_drafts(self.llm)

    def check(self, prompts, first_entry=0, **options):
        """Compares the confidence of every node of every draft, and gives the replies."""
        self._seen.clear()
        replies = self.llm.generate_many(prompts, **DRAFTING | options)
        depths = [
            check_confidences(
                tree, mtp_logits(self.model, self.layer, tokens, first_entry), rel=1e-3
            )
            for tokens, tree in self._seen
            if tree
        ]
        assert max(depths) >= 2
        return replies


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in FAMILIES),
        ("qwen3_5", {"kernels": "reference"}),
        ("qwen3_5", {"shapes": "static", "warmup_seconds": 0}),
        ("deepseek_v3", {"shapes": "static", "warmup_seconds": 0}),
    ],
    ids=str,
)
def test_the_drafts_are_transformers_also_after_a_prefix_hit_and_a_fork(family, settings, saved):
    drafts, first = Drafts(*saved(family), **settings), random_ids(45)
    (reply, _) = drafts.check([first, random_ids(3, 1)])
    assert reply.token_ids == greedy(drafts.model, first, 6)
    # The second parts at a page's end, whose entry was made with the first one's next token.
    for shared in (35, 32):
        (reply,) = drafts.check([first[:shared] + random_ids(9, shared)])
        assert reply.cached_tokens == 32
    (reply,) = drafts.check([random_ids(20, 2)], num_return_sequences=2, temperature=2, seed=1)
    assert reply.token_ids[0] != reply.others[0].token_ids[0]


@pytest.mark.parametrize("family", ["qwen3_5", "glm4_moe"])
def test_the_drafts_are_transformers_after_a_preemption(family, saved):
    drafts = Drafts(*saved(family), kv_cache_tokens=64, max_prefill_tokens=64)
    drafts.check([random_ids(25, seed) for seed in range(2)], max_tokens=26, draft_length=11)
    assert drafts.llm._engine.stats().preemptions_total


def test_pages_that_a_request_without_drafts_filled_are_left_out(saved):
    drafts, prompt = Drafts(*saved("glm4_moe")), random_ids(40)
    drafts.llm.generate(prompt, speculation="off", max_tokens=1)
    (reply,) = drafts.check([prompt], first_entry=32)
    assert reply.cached_tokens == 32


def test_two_ranks_make_the_same_drafts(saved):
    drafts, prompt = Drafts(*saved("qwen3_5"), tensor_parallel=2), random_ids(30)
    (reply,) = drafts.check([prompt])
    assert reply.token_ids == greedy(drafts.model, prompt, 6)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5", {}),
        ("qwen3_5", {"shapes": "static", "max_buckets": 8, "max_batch_size": 16}),
        ("qwen3_5_moe_text", {"quantize": "int4", "kv_precision": "int8"}),
        ("deepseek_v3", {"quantize": "int8"}),
    ],
    ids=str,
)
def test_replies_do_not_change(family, settings, saved):
    folder, requests = str(saved(family)[0]), mixed_requests(28, longest=90)
    settings = settings | {"kv_cache_tokens": 320, "max_prefill_tokens": 40}
    expected = LLM(folder, speculation="off", **settings).generate_many(requests)
    llm = LLM(folder, speculation="mtp", **settings)
    assert_alike(llm.generate_many(requests), expected)
    assert llm.generate(random_ids(9), **DRAFTING).details.num_drafted_tokens
    assert llm._engine.stats().kv_pages_used == 0


def test_auto_asks_the_layer_and_off_does_not_load_it(saved, monkeypatch):
    folder, model, _ = saved("qwen3_5")
    llm, asked = LLM(str(folder), kv_cache_tokens=256), []
    auto = llm._engine._speculator.auto
    monkeypatch.setattr(auto, "_is_busy", lambda rows: False)  # which is found by timing
    monkeypatch.setattr(auto._network, "guesses", spying(auto._network.guesses, asked))
    assert llm.generate(random_ids(9), max_tokens=6).token_ids == greedy(model, random_ids(9), 6)
    assert asked

    llm = LLM(str(folder), kv_cache_tokens=256, speculation="off")
    assert llm._engine.runner._decoder.mtp is None
    with pytest.raises(InvalidRequest, match="served with --speculation mtp"):
        llm.generate([5], speculation="mtp")


def spying(function, calls):
    return lambda *arguments: calls.append(arguments) or function(*arguments)


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "glm4_moe"])
def test_a_checkpoint_without_the_layer_is_refused_only_if_it_is_asked_for(family, tmp_path):
    save_tiny(tmp_path, family)
    with pytest.raises(StartupError, match=r"--speculation mtp: .* no layer for multi-token"):
        LLM(str(tmp_path), speculation="mtp")
    assert "mtp" not in LLM(str(tmp_path), kv_cache_tokens=64)._engine.validator.speculations


@pytest.mark.parametrize(("missing", "ranks"), [("mtp.norm.weight", 1), ("mtp.fc.weight", 2)])
def test_auto_serves_without_a_layer_that_lacks_a_tensor(missing, ranks, saved, tmp_path):
    folder, model, _ = saved("qwen3_5")
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    del tensors[missing]
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=r"mtp\.norm\.weight|no layer for multi-token"):
        LLM(str(tmp_path), speculation="mtp")
    llm = LLM(str(tmp_path), kv_cache_tokens=64, tensor_parallel=ranks)
    assert llm.generate([5, 6], max_tokens=4).token_ids == greedy(model, [5, 6], 4)


@pytest.mark.parametrize("family", ["qwen3_5", "deepseek_v3"])
def test_an_update_replaces_the_layer_only_if_it_has_one(family, saved, tmp_path):
    drafts, prompts = Drafts(*saved(family)), [random_ids(40)]
    drafts.check(prompts)
    drafts.model = save_tiny(tmp_path, family)
    for parameter in drafts.model.parameters():
        parameter.mul_(1 + 0.2 * torch.randn_like(parameter))
    drafts.llm.update_weights(drafts.model.state_dict())
    drafts.check(prompts)

    drafts.model.save_pretrained(tmp_path / "update")
    restarted = Drafts(saved(family)[0], drafts.model, drafts.layer, weights=f"{tmp_path}/update")
    restarted.check(prompts)

    drafts.model = save_tiny(tmp_path, family)
    drafts.layer = add_mtp(tmp_path, drafts.model, seed=1)
    drafts.llm.update_weights(tmp_path)
    drafts.check(prompts)
