"""`ensemble` and its three models, through the real Triton."""

import json
import urllib.error

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from support.models import PASSAGE, greedy, user
from support.server import RawStream, token_ids_together

PROMPT = "Once upon a time"


@pytest.fixture
def raw(server):
    with RawStream(server) as stream:
        yield stream


@pytest.fixture(scope="module")
def story(smol, smol_tokenizer):
    ids = greedy(smol, smol_tokenizer.encode(PROMPT), 16)
    return ids, smol_tokenizer.decode(ids)


def joined(responses):
    return "".join(response["text_output"][0].decode() for response in responses)


def test_greedy_tokens_equal_transformers_alone(client, mixed, smol_tokenizer):
    for prompt, limit, expected in mixed[:6]:
        reply = client.generate(prompt, max_tokens=limit, temperature=0)
        assert reply.token_ids == expected
        assert reply.text == smol_tokenizer.decode(expected, skip_special_tokens=True)


def test_greedy_tokens_equal_transformers_among_32_mixed_requests(server, mixed):
    before = server.metric("generated_tokens_total")
    expected = [ids for _, _, ids in mixed]
    assert token_ids_together(server.url, mixed) == expected
    server.wait_until_idle()
    assert server.metric("generated_tokens_total") - before == sum(map(len, expected))


def test_greedy_tokens_equal_transformers_with_a_warm_prefix(client, smol, smol_tokenizer):
    cold = client.generate(f"Log: {PASSAGE} Meanwhile", max_tokens=1)
    prompt = f"Log: {PASSAGE} The next morning"
    warm = client.generate(prompt, max_tokens=12)
    assert cold.cached_tokens == 0
    assert warm.cached_tokens > warm.prompt_tokens - 20
    assert warm.token_ids == greedy(smol, smol_tokenizer.encode(prompt), 12)


def test_a_stream_of_responses(raw, story):
    flags = {"return_num_output_tokens": True, "return_log_probs": True, "stream": True}
    responses = raw.ask("ensemble", {"text_input": PROMPT, "max_tokens": 16} | flags)
    assert responses[0]["output_ids"].tolist() == [story[0][:1]]
    assert joined(responses) == story[1]
    assert sum(response["num_output_tokens"].sum() for response in responses) == 16
    assert ["finish_reason" in response for response in responses[-2:]] == [False, True]
    log_probs = np.concatenate([response["output_log_probs"][0] for response in responses])
    assert len(log_probs) == 16
    assert responses[-1]["cum_log_probs"][0] == pytest.approx(log_probs.sum(), abs=1e-4)


def test_a_compact_stream_repeats_nothing_and_the_client_fills_it_in(raw, client):
    values = {"text_input": PROMPT, "max_tokens": 16, "stream": True, "compact_stream": True}
    first, *later = raw.ask("ensemble", values | {"return_num_input_tokens": True})
    assert first["num_input_tokens"].tolist() == [4]
    assert set().union(*later) == {"text_output", "output_ids", "finish_reason"}
    client.generate(PASSAGE, max_tokens=1)
    parts = list(client.stream(PASSAGE, max_tokens=8, num_return_sequences=2, temperature=1))
    ((count, cached),) = {(part.prompt_tokens, part.cached_tokens) for part in parts}
    assert 0 < cached < count
    assert {part.index for part in parts} == {0, 1}


def test_one_response_when_not_streaming_however_long_it_takes(raw, story):
    values = {"text_input": PROMPT, "max_tokens": 60, "return_num_input_tokens": True}
    (response,) = raw.ask("ensemble", values | {"ignore_eos": True})
    assert response["output_ids"][0, :16].tolist() == story[0]
    assert response["text_output"].shape == (1,)
    assert response["finish_reason"].tolist() == [b"length"]
    assert response["sequence_length"].tolist() == [60]
    assert response["num_input_tokens"].tolist() == [4]


@pytest.mark.parametrize("stream", [False, True])
def test_the_prompt_is_echoed_on_request(raw, story, stream):
    values = {"text_input": PROMPT, "max_tokens": 16, "exclude_input_in_output": False}
    assert joined(raw.ask("ensemble", values | {"stream": stream})) == PROMPT + story[1]


def test_a_reply_ends_with_its_eos(client, smol_tokenizer):
    reply = client.generate(user("What is the capital of France?"), max_tokens=100)
    assert (reply.finish_reason, reply.token_ids[-1]) == ("eos", smol_tokenizer.eos_token_id)
    assert "Paris" in reply.text


def test_stop_words(client, story):
    text = story[1]
    inside_tokens = text[10:17]
    parts = list(client.stream(PROMPT, max_tokens=16, stop_words=["zzz", inside_tokens]))
    assert "".join(part.text for part in parts) == text[: text.index(inside_tokens)]
    assert parts[-1].finish_reason == "stop"
    almost = client.stream(PROMPT, max_tokens=16, stop_words=text[-6:] + "zzz")
    assert "".join(part.text for part in almost) == text
    late = client.generate(PROMPT, max_tokens=16, min_tokens=16, stop_words=text[:3])
    assert late.text == text


def test_characters_that_span_tokens_arrive_whole(client, smol_tokenizer):
    parts = list(client.stream("🦑🦑🦑🦑🦑🦑", max_tokens=9))
    ids = [token for part in parts for token in part.token_ids]
    assert "".join(part.text for part in parts) == smol_tokenizer.decode(ids) == "🦑🦑🦑"


def test_truncation_is_from_the_left(client, smol, smol_tokenizer):
    reply = client.generate(PASSAGE, truncate=10, max_tokens=6)
    assert reply.prompt_tokens == 10
    assert reply.token_ids == greedy(smol, smol_tokenizer.encode(PASSAGE)[-10:], 6)


def test_what_tensorrt_llm_clients_send(raw, story):
    values = {"text_input": PROMPT, "max_tokens": 16, "top_k": 1, "top_p": 0, "temperature": 1}
    values |= {"random_seed": 2**64 - 1, "min_length": 1, "beam_width": 1, "length_penalty": 1}
    values |= {"stop_words": [""], "bad_words": [""], "embedding_bias_words": [""], "pad_id": 2}
    only_text = [triton.InferRequestedOutput("text_output")]
    responses = raw.ask("ensemble", values, outputs=only_text)
    assert [list(response) for response in responses] == [["text_output"]]
    assert joined(responses) == story[1]


def test_repeated_request_ids_do_no_harm(raw, story):
    for _ in range(2):
        raw.send("ensemble", {"text_input": PROMPT, "max_tokens": 16}, request_id="same")
    assert [joined(raw.responses()) for _ in range(2)] == [story[1]] * 2


def test_each_model_can_be_called_alone(server, raw, story, smol_tokenizer):
    (tokenized,) = raw.ask("preprocessing", {"text_input": PROMPT})
    ids = tokenized["input_ids"][0].tolist()
    assert ids == smol_tokenizer.encode(PROMPT)
    responses = raw.ask("generator", {"input_ids": ids, "max_tokens": 16, "stream": True})
    assert [i for response in responses for i in response["output_ids"][0]] == story[0]
    assert joined(raw.ask("postprocessing", {"token_ids": story[0]})) == story[1]


def test_http_generate_and_generate_stream(server, story):
    body = {"text_input": PROMPT, "max_tokens": 16}
    with server.http("/v2/models/ensemble/generate", body) as answer:
        assert json.load(answer)["text_output"] == story[1]
    with server.http("/v2/models/ensemble/generate_stream", body | {"stream": True}) as events:
        texts = [json.loads(line[5:])["text_output"] for line in events if line.strip()]
    assert len(texts) > 1
    assert "".join(texts) == story[1]
    with pytest.raises(urllib.error.HTTPError, match="400") as refusal:
        server.http("/v2/models/ensemble/generate", body | {"top_k": -4})
    assert "top_k: expected int >= 0" in json.load(refusal.value)["error"]


BAD_REQUESTS = [
    ("ensemble", {"max_tokens": 4}, "exactly one of text_input and messages"),
    ("ensemble", {"text_input": "a", "messages": "[]"}, "exactly one of"),
    ("ensemble", {"text_input": "a", "input_ids": [5]}, "exactly one of"),
    ("ensemble", {"messages": str([{}] * 8193)}, "8193 messages are over the limit"),
    ("ensemble", {"input_ids": [5, -1]}, "input_ids: -1 is not in"),
    ("ensemble", {"input_ids": [5], "thinking": False}, "need messages"),
    ("ensemble", {"text_input": ""}, "text_input: it is empty"),
    ("ensemble", {"text_input": b"ab\xff"}, "text_input: byte 2 is not valid UTF-8"),
    ("ensemble", {"text_input": "a" * (2**20 + 1)}, "text_input: 1048577 bytes .* 1048576"),
    ("ensemble", {"text_input": " a" * 8192}, "8192 tokens.* context holds 8192"),
    ("ensemble", {"text_input": " a" * 400000}, "far more tokens than the 8192"),
    ("ensemble", {"messages": "[{"}, "messages: "),
    ("ensemble", {"messages": "[" * 100000}, "messages: "),
    ("ensemble", {"messages": "[]"}, "messages: expected at least 1"),
    ("ensemble", {"messages": '[{"role": "user", "content": 3}]'}, r"messages\[0\].*content"),
    ("ensemble", {"text_input": "a", "max_tokens": 0}, "max_tokens: expected int >= 1"),
    ("ensemble", {"text_input": "a", "temperature": np.nan}, "temperature: "),
    ("ensemble", {"text_input": "a", "top_p": 1.5}, "top_p: expected float <= 1.0"),
    ("ensemble", {"text_input": "a", "truncate": 0}, "truncate: expected int >= 1"),
    ("ensemble", {"text_input": "a", "stop_words": ["x" * 257]}, "stop_words: .*256"),
    ("ensemble", {"text_input": "a", "beam_width": 17}, "beam_width: expected int <= 16"),
    ("ensemble", {"text_input": "a", "speculation": "eagle"}, "speculation: .*--draft-model"),
    ("ensemble", {"text_input": "a", "draft_input_ids": [49152]}, "draft_input_ids: 49152"),
    ("ensemble", {"text_input": "a", "guided_decoding_guide_type": "x"}, "one of .*regex"),
    ("ensemble", {"text_input": "a", "seed": 1, "random_seed": 2}, "random_seed: .*seed"),
    ("generator", {"input_ids": [1, 49152]}, "input_ids: 49152 is not in 0 to 49151"),
    ("generator", {"max_tokens": 1}, "input_ids: expected at least 1"),
    ("postprocessing", {"token_ids": [-1]}, "token_ids: "),
    ("postprocessing", {"chunk": [1, 2]}, "chunk: "),
]


def test_bad_requests_are_refused_by_name_and_harm_no_other(client, raw, story):
    bystander = client.stream(PROMPT, max_tokens=100, ignore_eos=True)
    ids = next(bystander).token_ids
    for model, values, message in BAD_REQUESTS:
        with pytest.raises(InferenceServerException, match=rf"\[invalid_request\] .*{message}"):
            raw.ask(model, values)
    ids += [token for part in bystander for token in part.token_ids]
    assert (len(ids), ids[:16]) == (100, story[0])


def test_values_at_their_limits_are_accepted(raw):
    values = {"text_input": "a", "max_tokens": 1, "repetition_penalty": 0.01, "stop_words": []}
    assert raw.ask("ensemble", values)[0]["finish_reason"].tolist() == [b"length"]
