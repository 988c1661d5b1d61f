"""llama-index's and litellm's Triton clients get transformers' greedy text."""

import socket

import pytest

from support.models import greedy, user

PROMPT, TOKENS = "Describe the sea at dawn, in a café ☕", 24


@pytest.fixture
def continuation(smol, smol_tokenizer):
    def text(prompt, tokens=TOKENS):
        ids = greedy(smol, smol_tokenizer.encode(prompt), tokens)
        return smol_tokenizer.decode(ids, skip_special_tokens=True)

    return text


def test_llama_index(server, run_script, continuation):
    prompt = "The tide went out at dawn, and"
    found = run_script("llama-index", "with_llama_index.py", server.url, prompt, TOKENS)
    assert found["unstreamed"] == continuation(prompt)
    # It reads one response fewer than `tokens`, so it may leave out the last token.
    plain, chat = (
        {continuation(text), continuation(text, TOKENS - 1)}
        for text in (prompt, found["chat_prompt"])
    )
    assert {found["complete"], "".join(found["stream_complete"])} <= plain
    assert {found["chat"], "".join(found["stream_chat"])} <= chat
    assert len(found["stream_complete"]) > 1
    assert "top_p: expected" in found["refusal"]


def test_litellm(server, run_script, continuation, smol_tokenizer, tokenizer_folder):
    url = f"http://127.0.0.1:{server.http_port}"
    found = run_script("litellm", "with_litellm.py", url, tokenizer_folder, PROMPT, TOKENS)
    text = continuation(
        smol_tokenizer.apply_chat_template(user(PROMPT), add_generation_prompt=True, tokenize=False)
    )
    for replies in (found["ensemble"], found["vllm_model"]):
        assert replies["whole"] == "".join(replies["stream"]) == "".join(replies["asyncio"]) == text
        assert len(replies["stream"]) > 2
        assert "min_p: expected" in replies["refusal"]


def test_the_fence_stops_a_client_that_strays(run_client):
    with socket.create_server(("127.0.0.1", 0)) as other:
        program = f"import socket; socket.socket().connect({other.getsockname()})"
        with pytest.raises(AssertionError, match="it tried to reach"):
            run_client("litellm", "python", "-c", program)
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()
