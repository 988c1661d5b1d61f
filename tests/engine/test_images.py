"""Images through the engine, on tiny random checkpoints, against transformers."""

import functools
import json
import shutil
import threading
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from nereid.engine.images import encoder
from nereid.engine.images.encoding import Encoding
from nereid.engine.images.loading import with_images
from nereid.errors import InvalidRequest, Overloaded, StartupError
from nereid.llm import LLM
from nereid.model.checkpoint import open_model
from nereid.model.vision import VisionTower
from nereid.settings import Settings
from nereid.text.tokenizer import Tokenizer
from support.images import (
    RECIPES,
    Truth,
    check_reply,
    data_url,
    noise,
    save_tiny_vision,
    saved,
    turn,
)
from support.loras import save_lora
from support.models import greedy, random_ids, save_tiny, user
from support.mtp import add_mtp

SMALL = {"kv_cache_tokens": 2048, "threads": 1, "max_prefill_tokens": 30, "weight_cache": "off"}
ASK = {"max_tokens": 6, "ignore_eos": True, "num_top_log_probs": 20, "return_log_probs": True}
KINDS = ["idefics3", "gemma3", "qwen3_vl", "qwen3_5"]
# With seed 0, two experts of qwen3_vl_moe tie for a token, and rounding chooses between them.
WIDE, TALL, OTHER = noise(60, 25, seed=3), noise(30, 45, seed=1), noise(60, 25, seed=2)
ONE = [turn(None, "what is in this image, and where.")]
SEVERAL = [turn("compare ", None, None, " now"), turn("well", role="assistant"), turn("and", None)]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    @functools.cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        return str(folder), save_tiny_vision(folder, family)

    return save


def encoded(llm):
    return llm._engine.stats().images_encoded_total


@pytest.mark.parametrize("family", RECIPES)
def test_replies_match_transformers_in_one_batch_of_small_chunks(tiny, family):
    folder, truth = tiny(family)
    cases = [(ONE, [WIDE]), (ONE, [OTHER]), (user("no image"), []), (SEVERAL, [TALL, WIDE, OTHER])]
    expected = [truth.reply(*case, 6) for case in cases]
    assert not np.allclose(expected[0][2], expected[1][2], atol=0.01)
    for how in ({}, {"kernels": "reference"}, {"shapes": "static", "warmup_seconds": 0}):
        llm = LLM(folder, **SMALL, **how)
        replies = llm.generate_many([(m, {"images": images}) for m, images in cases], **ASK)
        for reply, own in zip(replies, expected, strict=True):
            check_reply(reply, own)
        assert encoded(llm) == 3


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_any_size_gets_the_tokens_of_transformers_processor(tiny, family):
    folder, truth = tiny(family)
    tokenizer = LLM(folder, **SMALL)._engine.tokenizer

    @hypothesis_settings(max_examples=60, deadline=None, derandomize=True)
    @given(st.integers(1, 200), st.integers(1, 200))
    def check(width, height):
        image = noise(width, height)
        expected = truth.inputs(ONE, [image])["input_ids"][0].tolist()
        assert tokenizer.encode(ONE, images=[image]) == expected

    check()


@pytest.mark.parametrize("family", KINDS)
def test_the_prefix_cache_is_keyed_on_the_image(tiny, family):
    folder, truth = tiny(family)
    llm, longer = LLM(folder, **SMALL), [*ONE, turn("a", role="assistant"), turn("more")]
    llm.generate(ONE, images=[WIDE], **ASK)
    again, other = (llm.generate(longer, images=[image], **ASK) for image in (WIDE, OTHER))
    check_reply(again, truth.reply(longer, [WIDE], 6))
    check_reply(other, truth.reply(longer, [OTHER], 6))
    assert again.cached_tokens >= 48
    assert other.cached_tokens <= 16
    assert encoded(llm) == 2
    assert llm.generate(ONE, images=[WIDE], cache_salt="other", **ASK).cached_tokens == 0
    assert encoded(llm) == 3


@pytest.mark.parametrize("family", KINDS)
def test_preemption_beams_and_drafts_go_across_images(tiny, family, monkeypatch):
    def start_and_prepare(encoding):
        """Or else, on a busy machine, the requests may run one after another."""
        threading.Thread.start(encoding)
        encoding._is_resting.wait()

    monkeypatch.setattr(Encoding, "start", start_and_prepare)
    folder, truth = tiny(family)
    llm = LLM(folder, **SMALL | {"kv_cache_tokens": 256, "image_cache_bytes": 0})
    images, options = [noise(60, 25, seed) for seed in range(4)], ASK | {"max_tokens": 70}
    requests = [(ONE, {"images": [each]}) for each in images]
    replies = llm.generate_many(requests, speculation="off", **options)
    assert llm._engine.stats().preemptions_total
    expected = [truth.reply(ONE, [image], 70) for image in images]
    for reply, own in zip(replies, expected, strict=True):
        check_reply(reply, own)
    assert encoded(llm) == 4

    drafted = llm.generate(ONE, images=images[:1], speculation="lookahead", **options)
    assert drafted.details.num_drafted_tokens
    check_reply(drafted, expected[0])
    beams = llm.generate(ONE, images=[TALL], beam_width=3, max_tokens=5, ignore_eos=True)
    assert beams.token_ids == truth.reply(ONE, [TALL], 5, num_beams=3)[1]


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_bits_do_not_depend_on_chunks_or_neighbours(tiny, family):
    folder, how = tiny(family)[0], SMALL | {"dtype": "bfloat16"}
    prompts = [(SEVERAL, {"images": [TALL, WIDE, OTHER]}), (ONE, {"images": [TALL]}), "text"]
    alone = LLM(folder, **how | {"max_prefill_tokens": 512}).generate_many(prompts[:1], **ASK)[0]
    among = LLM(folder, **how).generate_many(prompts[::-1], **ASK)[-1]
    assert among.top_log_probs == alone.top_log_probs


@pytest.mark.parametrize("drafter", ["mtp", "draft"])
def test_a_drafter_that_sees_no_image_changes_no_reply(tiny, drafter, tmp_path):
    folder, truth = tiny("qwen3_5")
    add_mtp(shutil.copytree(folder, tmp_path / "m"), truth.model)
    how = {"speculation": drafter} | ({"draft_model": folder} if drafter == "draft" else {})
    llm, images = LLM(str(tmp_path / "m"), **SMALL, **how), [TALL, WIDE, OTHER]
    expected = truth.reply(SEVERAL, images, 6)
    for _ in range(2):  # the second time from the prefix cache
        check_reply(reply := llm.generate(SEVERAL, images=images, **ASK), expected)
        assert reply.details.num_drafted_tokens


def test_two_ranks_give_the_reply_of_transformers(tiny):
    folder, truth = tiny("qwen3_vl")
    llm, images = LLM(folder, **SMALL, tensor_parallel=2), [TALL, WIDE, OTHER]
    check_reply(llm.generate(SEVERAL, images=images, **ASK), truth.reply(SEVERAL, images, 6))


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_an_adapter_and_the_base_read_one_image_in_one_batch(tiny, family, tmp_path):
    folder, truth = tiny(family)
    tuned = Truth(
        save_lora(tmp_path, truth.model, target_modules=["q_proj", "up_proj"]), truth.processor
    )
    llm = LLM(folder, **SMALL, lora={"tuned": tmp_path})
    replies = llm.generate_many([ONE, (ONE, {"lora_name": "tuned"})], images=[WIDE], **ASK)
    for reply, own in zip(replies, (truth, tuned), strict=True):
        check_reply(reply, own.reply(ONE, [WIDE], 6))
    assert encoded(llm) == 1


def test_an_update_replaces_the_tower_and_its_cached_features(tmp_path):
    truth = save_tiny_vision(tmp_path / "old", "gemma3")
    llm = LLM(str(tmp_path / "old"), **SMALL)
    before = llm.generate(ONE, images=[WIDE], **ASK)
    with torch.no_grad():
        truth.model.model.multi_modal_projector.mm_input_projection_weight.neg_()
    truth.model.save_pretrained(tmp_path / "new")
    llm.update_weights(tmp_path / "new")
    after = llm.generate(ONE, images=[WIDE], **ASK)
    check_reply(after, truth.reply(ONE, [WIDE], 6))
    assert after.log_probs != before.log_probs


def test_every_way_to_give_an_image_gives_one_reply(tiny, tmp_path):
    folder, truth = tiny("qwen3_vl")
    llm, expected = LLM(folder, **SMALL), truth.reply(ONE, [WIDE], 6)
    WIDE.save(path := tmp_path / "wide.png")
    text, url = ONE[0]["content"][1], data_url(WIDE)
    for image in (saved(WIDE), path, str(path), url):
        check_reply(llm.generate(user(text["text"]), images=[image], **ASK), expected)
    for part in (
        {"type": "image", "image": WIDE},
        {"type": "image", "url": url},
        {"type": "image_url", "image_url": {"url": url}},
    ):
        check_reply(llm.generate([{"role": "user", "content": [part, text]}], **ASK), expected)
    check_reply(llm.generate(expected[0], images=[WIDE], **ASK), expected)


def test_streams_go_on_while_an_image_is_encoded(tiny, monkeypatch):
    folder, truth = tiny("gemma3")
    llm, encode, threads = LLM(folder, **SMALL, speculation="off"), VisionTower.encode, []

    def endless(tower, inputs, pause):
        threads.append(threading.current_thread())
        while len(threads) == 1:
            pause(inputs["pixel_values"])
            time.sleep(0.001)
        return encode(tower, inputs, pause)

    monkeypatch.setattr(VisionTower, "encode", endless)
    llm._check(ONE, {"images": [WIDE]}).start("held")
    llm._inboxes["held"] = None
    ids = random_ids(40)
    reply = llm.generate(ids, max_tokens=12, ignore_eos=True)
    assert reply.token_ids == greedy(truth.model, ids, 12, eos_token_id=None)
    while not threads:
        llm._engine.step()
    llm._engine.cancel("held")
    threads[0].join(10)
    assert not threads[0].is_alive()
    assert encoded(llm) == llm._engine.stats().kv_pages_used == 0


def test_cancelled_requests_do_not_pile_up_decoded_images(tiny, monkeypatch):
    llm, prepare = LLM(tiny("gemma3")[0], **SMALL), VisionTower.prepare
    go_on, before = threading.Event(), set(threading.enumerate())
    monkeypatch.setattr(VisionTower, "prepare", lambda *given: go_on.wait(60) and prepare(*given))
    for seed in range(3 * encoder.MAX_ENCODINGS):
        llm._check(ONE, {"images": [noise(9, 9, seed)]}).start("left")
        for _ in range(2):
            llm._engine.step()
        llm._engine.cancel("left")
    decoding = [each for each in set(threading.enumerate()) - before if isinstance(each, Encoding)]
    go_on.set()
    assert len(decoding) == encoder.MAX_ENCODINGS
    assert llm.generate(ONE, images=[WIDE], max_tokens=1).token_ids


def test_requests_that_wait_for_images_are_not_preempted(tiny):
    llm = LLM(tiny("gemma3")[0], **SMALL, max_batch_size=2)
    llm.generate_many([(ONE, {"images": [noise(9, 9, seed)]}) for seed in range(5)], max_tokens=2)
    assert (encoded(llm), llm._engine.stats().preemptions_total) == (5, 0)


def test_a_file_that_is_cut_short_fails_only_its_own_request(tiny):
    folder, truth = tiny("idefics3")
    llm = LLM(folder, **SMALL)
    neighbour = llm.stream(ONE, images=[WIDE], **ASK)
    tokens = list(next(neighbour).token_ids)
    with pytest.raises(InvalidRequest, match=r"images\[1\]: it cannot be decoded: .*truncated"):
        llm.generate(user("look"), images=[WIDE, saved(TALL)[:2000]])
    tokens += [token for part in neighbour for token in part.token_ids]
    assert tokens == truth.reply(ONE, [WIDE], 6)[1]


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        (ONE, {}, 'there are 0, and the messages have 1 parts of type "image"'),
        (SEVERAL, {"images": [WIDE]}, "there are 1, and the messages have 3 parts"),
        ("no place", {"images": [WIDE]}, "the prompt has 0 of <image>"),
        (user("an <image> tag"), {"images": [WIDE]}, "the prompt has 2 of <image>"),
        ([5, 6], {"images": [WIDE]}, "they take 28 of the token <image>, and the prompt has 0"),
        (ONE, {"images": [WIDE], "truncate": 50}, "truncate: it would cut into an image"),
        (ONE, {"images": WIDE}, "expected a list of images"),
        (ONE, {"images": ["missing.png"]}, "images: .*No such file"),
        (user("many"), {"images": [noise(48, 48)] * 16}, "the context holds 512"),
        ([{"role": "user", "content": [{"type": "video"}]}], {}, r"messages\[0\].content\[0\]"),
    ],
)
def test_a_request_is_refused_by_name(tiny, prompt, options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        LLM(tiny("idefics3")[0], **SMALL).generate(prompt, **options)


def test_the_files_that_requests_hold_are_bounded(tiny, monkeypatch):
    monkeypatch.setattr(encoder, "MAX_HELD_IMAGE_BYTES", 0)
    llm = LLM(tiny("gemma3")[0], **SMALL, max_image_bytes=3 * len(saved(WIDE)) // 2)
    with pytest.raises(Overloaded, match="of images, the limit"):
        llm.generate_many([ONE, ONE], images=[saved(WIDE)])
    assert llm.generate(ONE, images=[saved(WIDE)], max_tokens=1).token_ids


ONLY_PARTS = "{% for part in messages[0].content %}{{ part.text }}{% endfor %}"
ONLY_TEXT = "{{ messages[0].content + '' }}"


@pytest.mark.parametrize("template", [ONLY_PARTS, ONLY_TEXT], ids=["parts", "text"])
@pytest.mark.parametrize("max_images", [0, 1])
def test_the_operators_template_gets_content_as_it_reads_it(tiny, tmp_path, template, max_images):
    folder = shutil.copytree(tiny("idefics3")[0], tmp_path / "m")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "its own"}))
    (folder / "chat_template.jinja").unlink()
    (chosen := tmp_path / "chosen.jinja").write_text(template)
    settings = Settings(model=str(folder), chat_template=str(chosen), max_images=max_images)
    tokenizer = Tokenizer(with_images(open_model(settings), settings).tokenizer)
    for messages in (user("the sea"), [turn("the sea")]):
        assert tokenizer.decode(tokenizer.encode(messages)) == "the sea"


def test_a_server_without_images_says_so(tiny, tmp_path, caplog):
    folder = tiny("gemma3")[0]
    save_tiny(tmp_path, "gemma3")  # with no image processor
    for model, how in [(str(tmp_path), {}), (folder, {"max_prefill_tokens": 16})]:
        with pytest.raises(InvalidRequest, match="reads only text"):
            LLM(model, **SMALL | how).generate(ONE, images=[WIDE])
    assert "no preprocessor_config.json" in caplog.text
    assert "25 tokens must fit in --max-prefill-tokens" in caplog.text
    with pytest.raises(InvalidRequest, match="--attention-window"):
        LLM(folder, **SMALL, attention_window=64).generate(ONE, images=[WIDE])
    with pytest.raises(StartupError, match="--image-processor: do_pan_and_scan"):
        LLM(folder, **SMALL, image_processor='{"do_pan_and_scan": true}')


@pytest.mark.parametrize(
    ("family", "values", "tokens"),
    [("idefics3", '{"do_image_splitting": false}', 4), ("qwen3_vl", '{"max_pixels": 200}', 10)],
)
def test_the_operator_can_make_images_smaller(tiny, family, values, tokens):
    folder, truth = tiny(family)
    llm = LLM(folder, **SMALL, image_processor=values)
    ids = llm._engine.tokenizer.encode(ONE, images=[WIDE])
    assert ids.count(truth.model.config.image_token_id) == tokens
    assert llm.generate(ONE, images=[WIDE], max_tokens=1).token_ids
