"""`vllm_model`, asked as the samples of Triton's vLLM backend ask it."""

import json
import math
import queue
import urllib.error
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from support.models import greedy, user
from support.server import ENDLESS, wait_until

PROMPT = "The tide went out at dawn, and"
GREEDY = {"temperature": "0"}
FURTHER = ["finish_reason", "cumulative_logprob", "logprobs"]
FURTHER += ["num_input_tokens", "num_output_tokens"]
EVERYTHING = {f"return_{name}": True for name in FURTHER}


@contextmanager
def sent(server, sampling, parameters=None, **values):
    values = {"text_input": PROMPT} | values
    if sampling is not None:
        values["sampling_parameters"] = sampling if type(sampling) is str else json.dumps(sampling)
    inputs = []
    for name, value in values.items():
        kind, dtype = ("BOOL", bool) if isinstance(value, bool) else ("BYTES", object)
        array = np.array([value], dtype)
        inputs.append(triton.InferInput(name, [1], kind).set_data_from_numpy(array))
    replies = queue.SimpleQueue()
    with triton.InferenceServerClient(server.url) as client:
        client.start_stream(lambda result, error: replies.put(error or result))
        client.async_stream_infer("vllm_model", inputs, parameters=parameters)
        try:
            yield replies
        finally:
            client.stop_stream(cancel_requests=True)


def ask(server, sampling, **values):
    responses = []
    with sent(server, sampling, **values) as replies:
        while True:
            if isinstance(reply := replies.get(timeout=120), Exception):
                raise reply
            message = reply.get_response()
            responses.append({x.name: reply.as_numpy(x.name).tolist() for x in message.outputs})
            if message.parameters["triton_final_response"].bool_param:
                return responses


def text_of(server, sampling, **values):
    (response,) = ask(server, sampling, exclude_input_in_output=True, **values)
    return response["text_output"][0].decode()


@pytest.fixture(scope="module")
def ids(smol, smol_tokenizer):
    return greedy(smol, smol_tokenizer.encode(PROMPT), 16)


def test_by_default_the_prompt_is_echoed_and_16_tokens_follow(server, smol_tokenizer, ids):
    text = smol_tokenizer.decode(ids)
    assert ask(server, GREEDY) == [{"text_output": [(PROMPT + text).encode()]}]
    assert text_of(server, GREEDY) == text


@pytest.mark.parametrize("stream", [False, True])
def test_every_output_agrees_with_transformers(server, smol, smol_tokenizer, ids, stream):
    prompt = smol_tokenizer.encode(PROMPT)
    truth = smol(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    values = EVERYTHING | {"stream": stream, "exclude_input_in_output": True}
    parts = ask(server, GREEDY | {"logprobs": 3}, **values)
    assert (len(parts) > 1) == stream
    assert b"".join(p["text_output"][0] for p in parts).decode() == smol_tokenizer.decode(ids)
    assert [p["finish_reason"] for p in parts] == [[b"None"]] * len(parts[1:]) + [[b"length"]]
    assert all(p["num_input_tokens"] == [len(prompt)] for p in parts)
    assert sum(p["num_output_tokens"][0] for p in parts) == 16
    total = truth[range(16), ids].sum().item()
    assert parts[-1]["cumulative_logprob"] == [pytest.approx(total, abs=1e-2)]
    places = [place for p in parts for place in json.loads(p["logprobs"][0])]
    for place, row in zip(places, truth, strict=True):
        assert place == {
            str(token): {
                "logprob": pytest.approx(row[token].item(), abs=1e-3),
                "rank": rank,
                "decoded_token": smol_tokenizer.decode(token),
            }
            for rank, token in enumerate(row.topk(3).indices.tolist(), 1)
        }


def test_an_unlikely_token_is_listed_with_the_likeliest(server, ids):
    sampling = GREEDY | {"max_tokens": 1, "logit_bias": {"30000": 100}}
    (response,) = ask(server, sampling | {"logprobs": 1}, return_logprobs=True)
    (place,) = json.loads(response["logprobs"][0])
    assert [(token, x.get("rank")) for token, x in place.items()] == [
        ("30000", None),
        (str(ids[0]), 1),
    ]
    assert ask(server, sampling, return_logprobs=True)[0]["logprobs"] == [b"null"]


def test_each_response_has_an_element_for_every_sequence(server, client):
    sampling = {"n": 3, "best_of": 3, "seed": 5, "top_k": -1, "stop": [" like", "."]}
    first = client.generate(
        PROMPT,
        num_return_sequences=3,
        seed=5,
        temperature=1,
        max_tokens=16,
        stop_words=[" like", "."],
    )
    texts = [reply.text.encode() for reply in (first, *first.others)]
    assert len(set(texts)) == 3
    (whole,) = ask(server, sampling, **EVERYTHING)
    assert whole["text_output"] == [PROMPT.encode() + text for text in texts]
    parts = ask(server, sampling, stream=True, **EVERYTHING)
    columns = zip(*(part["text_output"] for part in parts), strict=True)
    assert list(map(b"".join, columns)) == texts
    assert parts[-1]["finish_reason"] == whole["finish_reason"]
    assert parts[-1]["cumulative_logprob"] == pytest.approx(whole["cumulative_logprob"], abs=1e-3)
    assert all(map(math.isfinite, whole["cumulative_logprob"]))


def test_stops_truncation_and_special_tokens(server, smol, smol_tokenizer, ids):
    text = smol_tokenizer.decode(ids)
    (stopped,) = ask(server, GREEDY | {"stop": text[9:15]}, return_finish_reason=True)
    assert stopped == {"text_output": [(PROMPT + text[:9]).encode()], "finish_reason": [b"stop"]}
    ending = greedy(smol, smol_tokenizer.encode(PROMPT)[-3:], 4)
    truncated = GREEDY | {"truncate_prompt_tokens": 3, "max_tokens": "4"}
    assert text_of(server, truncated) == smol_tokenizer.decode(ending)
    special = GREEDY | {"logit_bias": {"1": 100}, "max_tokens": 2}
    assert text_of(server, special) == ""
    assert text_of(server, special | {"skip_special_tokens": False}) == "<|im_start|>" * 2


def test_a_null_limit_runs_to_the_eos(server, smol_tokenizer):
    prompt = smol_tokenizer.apply_chat_template(
        user("Hello!"), add_generation_prompt=True, tokenize=False
    )
    (response,) = ask(server, GREEDY | {"max_tokens": None}, text_input=prompt, **EVERYTHING)
    assert response["finish_reason"] == [b"stop"]


@pytest.mark.parametrize(
    ("guide", "texts"),
    [
        ({"choice": ["a+b (c)", "[x|y]."], "json": None, "disable_fallback": False}, None),
        ({"regex": "[78]"}, ["7", "8"]),
        ({"json": {"enum": [True]}}, ["true"]),
        ({"grammar": 'root ::= "sea"'}, ["sea"]),
    ],
)
def test_guides(server, guide, texts):
    for sampling in ({"structured_outputs": json.dumps(guide)}, {"guided_decoding": guide}):
        assert text_of(server, GREEDY | sampling).strip() in (texts or guide["choice"])


def test_without_the_tensor_the_requests_parameters_are_read(server, smol_tokenizer, ids):
    text = smol_tokenizer.decode(ids[:5])
    assert text_of(server, None, parameters=GREEDY | {"max_tokens": 5}) == text
    body = {"text_input": PROMPT, "parameters": {"temperature": 0, "top_p": 0.9, "max_tokens": 5}}
    with server.http("/v2/models/vllm_model/generate", body) as answer:
        assert json.load(answer)["text_output"] == PROMPT + text
    with server.http("/v2/models/vllm_model/generate_stream", body | {"stream": True}) as events:
        assert "".join(json.loads(x[5:])["text_output"] for x in events if x.strip()) == text
    with pytest.raises(urllib.error.HTTPError) as refusal:
        server.http("/v2/models/vllm_model/generate", body | {"lora_name": "doll"})
    assert "lora_name" in json.load(refusal.value)["error"]


@pytest.mark.parametrize(
    ("sampling", "values", "named"),
    [
        ({"lora_name": "doll"}, {}, "lora_name"),
        ({"temprature": 1}, {}, "temprature"),
        ({"prompt_logprobs": 0}, {}, "prompt_logprobs"),
        ({"allowed_token_ids": [5]}, {}, "allowed_token_ids"),
        ({"include_stop_str_in_output": True}, {}, "include_stop_str_in_output"),
        ({"n": 2, "best_of": 4}, {}, "best_of"),
        ({"n": 0}, {}, "n"),
        ({"temperature": "nan"}, {}, "temperature"),
        ({"stop": [5]}, {}, "stop"),
        ({"logprobs": -1}, {}, "logprobs"),
        ({"logit_bias": {"99999": 1}}, {}, "logit_bias"),
        ({"logit_bias": [1]}, {}, "logit_bias"),
        ({"structured_outputs": {"regex": "("}}, {}, "structured_outputs"),
        ({"guided_decoding": {"regex": "a", "structural_tag": "b"}}, {}, "guided_decoding"),
        ("[1]", {}, "sampling_parameters"),
        ('{"n": ' + "[" * 100_000, {}, "sampling_parameters"),
        ({}, {"text_input": ""}, "text_input"),
        ({}, {"text_input": b"\xff"}, "text_input"),
        ({}, {"image": "aGk="}, "image"),
        ({}, {"stream": True, "exclude_input_in_output": False}, "exclude_input_in_output"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_not_honoured_is_refused_by_name(server, sampling, values, named):
    with pytest.raises(InferenceServerException, match=rf"\[invalid_request\] {named}: "):
        ask(server, sampling, **values)


def test_a_parameter_that_asks_for_nothing_passes(server, smol_tokenizer, ids):
    idle = {"lora_name": None, "detokenize": "true", "length_penalty": 1.0, "max_tokens": 2}
    assert text_of(server, GREEDY | idle) == smol_tokenizer.decode(ids[:2])


def test_a_deadline(server):
    with pytest.raises(InferenceServerException, match="deadline_exceeded"):
        ask(server, ENDLESS | {"deadline_ms": 300})
    server.wait_until_idle()


@pytest.mark.parametrize("stream", [True, False])
def test_cancelling(server, stream):
    before = server.metric("generated_tokens_total")
    with sent(server, ENDLESS, stream=stream):
        wait_until(lambda: server.metric("generated_tokens_total") > before + 3)
        assert server.metric("kv_pages_used")
    server.wait_until_idle()
