"""huggingface_hub's client against the gateway, with transformers for the truth."""

import json
import re
import urllib.error

import numpy as np
import pytest
import torch
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

from support.models import SMOL, greedy, user

PROMPT = "The tide went out at dawn, and"


@pytest.fixture
def tgi(server):
    return InferenceClient(server.api_url, provider="hf-inference", token="-", timeout=120)


def test_details_prefill_and_top_tokens(tgi, smol, smol_tokenizer):
    ids = smol_tokenizer.encode(PROMPT)
    made = greedy(smol, ids, 5)
    truth = smol(torch.tensor([ids + made])).logits[0, :-1].log_softmax(-1)
    asked = {"max_new_tokens": 5, "details": True, "top_n_tokens": 3}
    reply = tgi.text_generation(PROMPT, **asked, decoder_input_details=True)
    details, tokens = reply.details, reply.details.prefill + reply.details.tokens
    assert reply.generated_text == smol_tokenizer.decode(made)
    assert (details.finish_reason, details.generated_tokens, details.seed) == ("length", 5, None)
    assert [(x.id, x.text) for x in tokens] == [(x, smol_tokenizer.decode(x)) for x in ids + made]
    chosen = truth[range(len(truth)), ids[1:] + made].tolist()
    assert [x.logprob for x in tokens] == pytest.approx([None, *chosen], abs=1e-3)
    assert [[x["id"] for x in top] for top in details.top_tokens] == truth[-5:].topk(
        3
    ).indices.tolist()

    events = list(tgi.text_generation(PROMPT, **asked, stream=True, return_full_text=True))
    assert [(x.index, dict(x.token)) for x in events] == list(
        enumerate(map(dict, details.tokens), 1)
    )
    assert [[y.id for y in x.top_tokens] for x in events] == truth[-5:].topk(3).indices.tolist()
    assert [x.generated_text for x in events] == [None] * 4 + [PROMPT + reply.generated_text]
    assert (events[-1].details.input_length, events[-1].details.generated_tokens) == (len(ids), 5)


def test_a_stop_sequence_is_kept_and_a_prompt_is_truncated(tgi, smol, smol_tokenizer):
    made = greedy(smol, smol_tokenizer.encode(PROMPT)[-4:], 3)
    stop = [smol_tokenizer.decode(made[1:])]
    reply = tgi.text_generation(PROMPT, stop=stop, truncate=4, details=True)
    assert (reply.generated_text, reply.details.finish_reason) == (
        smol_tokenizer.decode(made),
        "stop_sequence",
    )


def test_split_characters_line_separators_and_the_closing_token(tgi, smol_tokenizer):
    text = "🦀\u2028海"
    events = list(
        tgi.text_generation(
            "a", grammar={"type": "regex", "value": text}, stream=True, details=True
        )
    )
    *tokens, eos = (event.token for event in events)
    assert len(tokens) > len(text)
    assert "".join(x.text for x in tokens) == events[-1].generated_text == text
    assert (eos.text, eos.special) == (smol_tokenizer.eos_token, True)
    assert events[-1].details.finish_reason == "eos_token"


def test_a_json_grammar(tgi):
    schema = {"properties": {"wet": {"type": "boolean"}}, "required": ["wet"]}
    schema |= {"type": "object", "additionalProperties": False}
    named = {"name": "weather", "schema": schema}
    for kind, value in (("json", schema), ("json", json.dumps(schema)), ("json_schema", named)):
        text = tgi.text_generation(PROMPT, grammar={"type": kind, "value": value})
        assert re.fullmatch(r'\{"wet": (true|false)\}', text)
    reply = tgi.chat_completion(
        user("Is it wet?"), response_format={"type": "json_schema", "json_schema": named}
    )
    assert set(json.loads(reply.choices[0].message.content)) == {"wet"}


def test_a_reported_seed_repeats_the_sample_and_best_of_ranks(tgi):
    asked = {"max_new_tokens": 6, "temperature": 1.5, "details": True}
    first = tgi.text_generation(PROMPT, **asked)
    assert tgi.text_generation(PROMPT, **asked, seed=first.details.seed) == first
    best = tgi.text_generation(PROMPT, **asked, best_of=3, seed=1).details
    means = [np.mean([y.logprob for y in x.tokens]) for x in (best, *best.best_of_sequences)]
    assert means[0] > means[1] > means[2]


def test_the_named_routes(server, tgi):
    def post(path, **fields):
        body = {"inputs": PROMPT, "parameters": {"max_new_tokens": 3, "seed": None}} | fields
        with server.http(path, body, server.api_port) as reply:
            return reply.read().decode()

    text = tgi.text_generation(PROMPT, max_new_tokens=3)
    assert json.loads(post("/generate")) == {"generated_text": text}
    events = [json.loads(line[5:]) for line in post("/generate_stream").split("\n\n") if line]
    assert "".join(event["token"]["text"] for event in events) == text
    with pytest.raises(urllib.error.HTTPError, match="422"):
        post("/generate", parameters={"num_beams": 2})
    info = tgi.get_endpoint_info()
    assert (info["model_id"], info["max_total_tokens"]) == (SMOL, 8192)
    assert tgi.health_check()


@pytest.mark.parametrize(
    "parameters",
    [
        {"watermark": True},
        {"adapter_id": "a/b"},
        {"best_of": 2},
        {"best_of": 2, "do_sample": True, "stream": True},
        {"decoder_input_details": True, "details": True, "stream": True},
        {"temperature": 0},
        {"max_new_tokens": 0, "stream": True},
        {"top_n_tokens": 21},
        {"grammar": {"type": "regex", "value": "("}},
    ],
)
def test_what_is_not_honoured_is_refused_by_name(tgi, parameters):
    with pytest.raises(ValidationError, match=f"^{next(iter(parameters))}: "):
        tgi.text_generation(PROMPT, **parameters)
