"""Hybrids and the other recent families through Triton, against transformers' greedy tokens."""

import pytest
import transformers

from nereid_client import Client
from support.models import PASSAGE, greedy, random_ids, save_tiny, user
from support.mtp import add_mtp
from support.server import serving, wait_until

pytestmark = pytest.mark.long

FAMILIES = ["qwen3_5", "qwen3_5_moe", "qwen3_next", "gemma4", "gpt_oss", "lfm2"]
FAMILIES += ["granitemoehybrid", "nemotron_h", "glm4_moe", "mistral3"]
# The longest prompt and its reply fill the pool.
POOL_TOKENS, LONG = 160, 110


@pytest.mark.parametrize("family", FAMILIES)
def test_cold_warm_in_a_batch_and_preempted(family, tmp_path):
    model = save_tiny(folder := tmp_path / "model", family)
    prompts = [random_ids(50), random_ids(6, 1) * 6, random_ids(3, 2)]
    expected = [greedy(model, prompt, LONG, eos_token_id=None) for prompt in prompts]
    pool = f"--kv-cache-tokens={POOL_TOKENS}"
    with serving(tmp_path, folder, pool) as server, Client(server.url) as client:
        options = {"ignore_eos": True, "timeout": 60}
        cold, warm = (client.generate(prompts[0], max_tokens=9, **options) for _ in range(2))
        assert cold.token_ids == warm.token_ids == expected[0][:9]
        assert cold.cached_tokens == 0
        assert warm.cached_tokens >= 32

        def is_preempted():
            replies = client.generate_many(prompts * 2, max_tokens=LONG, **options)
            assert [reply.token_ids for reply in replies] == expected * 2
            server.wait_until_idle()
            return server.metric("preemptions_total")

        # Six such replies outgrow the pool if they overlap, which a starved client may miss.
        wait_until(is_preempted, 120)


def test_a_second_turn_computes_little_of_its_history_again(tmp_path):
    model = save_tiny(folder := tmp_path / "model", "qwen3_5", max_position_embeddings=4096)
    tokenizer, story = transformers.AutoTokenizer.from_pretrained(folder), PASSAGE * 5
    options = {"max_tokens": 12, "ignore_eos": True, "timeout": 60}
    with (
        serving(tmp_path, folder, "--tensor-parallel=2") as server,
        Client(server.url) as client,
        client.conversation() as conversation,
    ):
        first = conversation.generate(story, **options)
        second = conversation.generate("and then?", **options)
        assert len(server.processes("ranks.follower")) == 1
    assert first.prompt_tokens >= 2000
    assert second.prompt_tokens - second.cached_tokens <= 300
    said = [{"role": "assistant", "content": first.text}]
    for reply, messages in ((first, user(story)), (second, user(story) + said + user("and then?"))):
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert reply.token_ids == greedy(model, ids, 12, eos_token_id=None)


def test_a_checkpoints_own_layer_drafts(tmp_path):
    model, prompt = save_tiny(folder := tmp_path / "model", "qwen3_5"), random_ids(40)
    add_mtp(folder, model)
    with serving(tmp_path, folder, "--speculation=mtp") as server, Client(server.url) as client:
        reply = client.generate(prompt, max_tokens=20, timeout=60)
        assert reply.token_ids == greedy(model, prompt, 20)
        wait_until(lambda: server.metric("drafted_tokens_total"))
        assert "with mtp weights" in server.log
