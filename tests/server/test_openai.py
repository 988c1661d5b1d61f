"""The `openai` package against the gateway, with transformers for the truth."""

import json
import re

import numpy as np
import openai
import pydantic
import pytest
import torch

from support.models import PASSAGE, SMOL, greedy, user

# The package says so of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

PROMPT = "The tide went out at dawn, and"
GREEDY = {"model": SMOL, "temperature": 0}


class Place(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=12)


class Forecast(pydantic.BaseModel):
    place: Place  # so that the schema has a $ref
    days: int = pydantic.Field(ge=1, le=9)


WEATHER = openai.pydantic_function_tool(Forecast, name="weather")
CLOCK = {"type": "function", "function": {"name": "clock"}}


@pytest.fixture
def api(server):
    # Strict, so that every reply is held to OpenAI's own types.
    url, how = server.api_url + "/v1", {"_strict_response_validation": True}
    with openai.OpenAI(base_url=url, api_key="-", max_retries=0, timeout=120, **how) as client:
        yield client


@pytest.fixture
def loose(api):
    """For streamed text and echoes, where OpenAI too sends nulls that its types do not allow."""
    return api.with_options(_extra_kwargs={"_strict_response_validation": False})


def chat_ids(tokenizer, messages, **how):
    how = {"add_generation_prompt": True, "return_dict": False} | how
    return tokenizer.apply_chat_template(messages, **how)


def scores(model, ids):
    return model(torch.tensor([ids])).logits[0].log_softmax(-1)


def texts_by_index(chunks):
    texts = {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        texts[choice.index] = texts.get(choice.index, "") + choice.text
    return [texts[index] for index in range(len(texts))]


def test_models(api, smol):
    listed, _ = api.models.list()
    assert (listed.id, listed.max_model_len) == (SMOL, smol.config.max_position_embeddings)
    assert api.models.retrieve(SMOL) == listed
    with pytest.raises(openai.NotFoundError, match=SMOL) as raised:
        api.completions.create(model="gpt-4", prompt="a")
    assert (raised.value.code, raised.value.param) == ("model_not_found", "model")


def test_texts_and_token_ids_are_completed_streamed_or_not(api, loose, smol, smol_tokenizer):
    texts = [PROMPT, "1, 2, 3,"]
    ids = [smol_tokenizer.encode(text) for text in texts]
    truth = [smol_tokenizer.decode(greedy(smol, each, 6)) for each in ids]
    for prompt in (texts, ids, texts[0], ids[0]):
        count = 2 if prompt in (texts, ids) else 1
        asked = GREEDY | {"prompt": prompt, "max_tokens": 6}
        whole = api.completions.create(**asked)
        assert [(x.text, x.finish_reason) for x in whole.choices] == [
            (x, "length") for x in truth[:count]
        ]
        counts = sum(map(len, ids[:count])), 6 * count
        assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == counts
        *chunks, last = loose.completions.create(
            **asked, stream=True, stream_options={"include_usage": True}
        )
        assert texts_by_index(chunks) == truth[:count]
        assert [x.choices[0].finish_reason for x in chunks].count("length") == count
        assert (last.choices, last.usage.total_tokens) == ([], sum(counts))


def test_chat_with_content_parts_and_logprobs(api, smol, smol_tokenizer):
    system = {"role": "system", "content": "Be brief."}
    ids = chat_ids(smol_tokenizer, [system, *user("What is 2 + 2?\nOne number.")])
    *made, eos = greedy(smol, ids, 30)
    assert eos == smol_tokenizer.eos_token_id
    parts = [{"type": "text", "text": text} for text in ("What is 2 + 2?", "One number.")]
    messages = [system | {"role": "developer"}, *user(parts)]
    asked = GREEDY | {"messages": messages, "logprobs": True, "top_logprobs": 2}
    whole = api.chat.completions.create(**asked)
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == (smol_tokenizer.decode(made), "stop")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(ids), len(made) + 1)
    expected = scores(smol, ids + made)[len(ids) - 1 : -1].topk(2)
    for entry, values, tokens in zip(choice.logprobs.content, *expected, strict=True):
        assert [x.token for x in entry.top_logprobs] == [smol_tokenizer.decode(x) for x in tokens]
        assert [entry.logprob, entry.top_logprobs[1].logprob] == pytest.approx(
            values.tolist(), abs=1e-3
        )
        assert bytes(entry.bytes).decode() == entry.token
    with api.chat.completions.stream(**asked) as stream:
        (streamed,) = stream.get_final_completion().choices
    assert (streamed.message.role, streamed.message.content) == (
        "assistant",
        choice.message.content,
    )
    assert streamed.logprobs.content == choice.logprobs.content


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_scores_the_prompt_as_harnesses_expect(loose, smol, smol_tokenizer, max_tokens):
    text = "Paris is in France 🦀."
    ids = smol_tokenizer.encode(text)
    whole_ids = ids + greedy(smol, ids, 2)[:max_tokens]
    truth = scores(smol, whole_ids)[:-1]
    asked = GREEDY | {"max_tokens": max_tokens, "echo": True, "logprobs": 1}
    reply = loose.completions.create(prompt=[text, ids], **asked)
    assert reply.usage.completion_tokens == 2 * max_tokens
    for choice in reply.choices:
        found = choice.logprobs
        assert choice.text == smol_tokenizer.decode(whole_ids)
        assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
        chosen = truth[range(len(truth)), whole_ids[1:]].tolist()
        assert found.token_logprobs[1:] == pytest.approx(chosen, abs=1e-3)
        best = [max(top.values()) for top in found.top_logprobs[1:]]
        assert best == pytest.approx(truth.max(-1).values.tolist(), abs=1e-3)
        whole = [
            x for x in zip(found.tokens, found.text_offset, strict=True) if "bytes:" not in x[0]
        ]
        assert 4 < len(whole) < len(whole_ids)
        assert all(choice.text.startswith(token, offset) for token, offset in whole)
    chunks = list(loose.completions.create(prompt=text, n=2, stream=True, **asked))
    assert texts_by_index(chunks) == [choice.text] * 2
    second = [x.choices[0].logprobs for x in chunks if x.choices[0].index]
    assert [token for part in second for token in part.tokens] == found.tokens


def test_several_samples_and_the_best_of_them(api, loose):
    asked = {"model": SMOL, "prompt": PROMPT, "max_tokens": 6, "seed": -7}
    samples = api.completions.create(**asked, n=4, logprobs=0).choices
    assert len({x.text for x in samples}) > 1  # OpenAI's default is to sample
    assert texts_by_index(loose.completions.create(**asked, n=4, stream=True)) == [
        x.text for x in samples
    ]
    best = api.completions.create(**asked, best_of=4)
    likeliest = max(samples, key=lambda x: np.mean(x.logprobs.token_logprobs))
    assert [(x.text, x.logprobs) for x in best.choices] == [(likeliest.text, None)]


def test_vllms_fields_act_as_transformers_own(api, smol, smol_tokenizer):
    ids = smol_tokenizer.encode(PROMPT)
    (sea,) = smol_tokenizer.encode(" sea")

    def texts(**fields):
        reply = api.completions.create(**GREEDY, prompt=PROMPT, max_tokens=6, extra_body=fields)
        return [choice.text for choice in reply.choices]

    def truth(ids=ids, **how):
        return [smol_tokenizer.decode(greedy(smol, ids, 6, **how))]

    plain = greedy(smol, ids, 6)
    assert texts(logit_bias={sea: 100}) == [" sea" * 6]
    assert texts(repetition_penalty=0.5) == truth(repetition_penalty=0.5) != truth()
    assert texts(use_beam_search=True, n=3)[:1] == truth(num_beams=3)
    assert texts(truncate_prompt_tokens=3) == truth(ids[-3:]) != truth()
    assert texts(temperature=5, top_k=1) == texts(temperature=5, top_k=-1, min_p=1) == truth()
    before, through = (smol_tokenizer.decode(plain[:count]) for count in (3, 4))
    assert texts(stop_token_ids=plain[3:4]) == [before]
    assert texts(stop_token_ids=plain[3:4], include_stop_str_in_output=True) == [through]
    word = through[len(before) - 2 : len(before) + 1]
    assert texts(stop=word) == [before[:-2]]
    assert texts(stop=[word], include_stop_str_in_output=True) == [before[:-2] + word]
    eos = {"logit_bias": {smol_tokenizer.eos_token_id: 100}}
    assert texts(**eos, skip_special_tokens=False) == [""]
    assert texts(**eos, skip_special_tokens=False, ignore_eos=True) == [
        smol_tokenizer.eos_token * 6
    ]
    assert texts(**eos, min_tokens=3) == [before]


def test_the_templates_switches(api, smol, smol_tokenizer):
    messages = [*user("Count."), {"role": "assistant", "content": "1, 2,"}]
    how = {"add_generation_prompt": False, "continue_final_message": True}
    truth = smol_tokenizer.decode(greedy(smol, chat_ids(smol_tokenizer, messages, **how), 4))
    for fields in (how, {"chat_template_kwargs": how}):
        reply = api.chat.completions.create(
            **GREEDY, messages=messages, max_completion_tokens=4, extra_body=fields
        )
        assert reply.choices[0].message.content == truth


def test_usage_counts_cached_tokens_within_a_salt(api):
    def cached(salt):
        reply = api.completions.create(
            **GREEDY, prompt=PASSAGE[:300], max_tokens=1, extra_body={"cache_salt": salt}
        )
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [bool(cached(salt)) for salt in ("one tenant", "one tenant", "another")] == [0, 1, 0]


def test_formats_and_guides(api):
    asked = GREEDY | {"messages": user("The weather in Oslo for 3 days?"), "max_tokens": 60}
    parsed = api.chat.completions.parse(**asked, response_format=Forecast).choices[0].message.parsed
    assert isinstance(parsed, Forecast)
    closing = {"logit_bias": {"109": 100}, "response_format": {"type": "json_object"}}  # 109 is }
    for fields, pattern in [
        (closing, r"\{.*\}"),
        ({"guided_regex": r"\d{3}"}, r"\d{3}"),
        (
            {"guided_json": Place.model_json_schema() | {"additionalProperties": False}},
            r'\{"city": ".*"\}',
        ),
        ({"guided_choice": ['a "wet" é', "dry\n"]}, 'a "wet" é|dry\n'),
        ({"structured_outputs": {"grammar": 'root ::= "sun" | "rain"'}}, "sun|rain"),
    ]:
        text = api.chat.completions.create(**asked, extra_body=fields).choices[0].message.content
        assert re.fullmatch(pattern, text)


def test_a_forced_call_fits_its_schema_streamed_or_not_and_can_be_answered(api):
    asked = GREEDY | {"messages": user("The weather in Oslo for 3 days?"), "max_tokens": 90}
    asked["tools"] = [CLOCK, WEATHER]
    named = {"type": "function", "function": {"name": "weather"}}
    (choice,) = api.chat.completions.create(**asked, tool_choice=named).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == (
        "tool_calls",
        None,
        "weather",
    )
    Forecast.model_validate_json(call.function.arguments)
    with api.chat.completions.stream(**asked, tool_choice=named) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.arguments == call.function.arguments

    reply = api.chat.completions.create(**asked | {"tools": [CLOCK]}, tool_choice="required")
    calls = reply.choices[0].message.tool_calls
    assert {(x.function.name, x.function.arguments) for x in calls} == {("clock", "{}")}

    result = {"role": "tool", "tool_call_id": call.id, "content": json.dumps({"sky": "hail"})}
    asked |= {"messages": [*asked["messages"], choice.message, result], "max_tokens": 2}
    with_tools, without = (
        api.chat.completions.create(**asked, tool_choice=how) for how in ("auto", "none")
    )
    assert with_tools.usage.prompt_tokens > without.usage.prompt_tokens + 100


def test_embeddings_are_the_normalized_final_states(api, smol, smol_tokenizer):
    texts = ["The sea", PROMPT]
    ids = [smol_tokenizer.encode(text) for text in texts]
    states = [smol.model(torch.tensor([each])).last_hidden_state[0] for each in ids]
    truth = torch.nn.functional.normalize(torch.stack([each[-1] for each in states]))
    floats = api.embeddings.create(model=SMOL, input=texts, encoding_format="float")
    assert floats.usage.prompt_tokens == sum(map(len, ids))
    assert np.allclose([x.embedding for x in floats.data], truth, atol=1e-4)
    with pytest.raises(openai.BadRequestError, match="dimensions"):
        api.embeddings.create(model=SMOL, input="a", dimensions=8)
    with pytest.raises(openai.BadRequestError, match="input: text 65: "):
        api.embeddings.create(model=SMOL, input=[[5]] * 65 + [[10**6]])


def test_embeddings_of_token_ids_in_base64(loose, smol, smol_tokenizer):
    ids = [smol_tokenizer.encode(text) for text in ("The sea", PROMPT)]
    truth = [smol.model(torch.tensor([each])).last_hidden_state[0].mean(0) for each in ids]
    how = {"pooling": "mean", "normalize": False, "priority": 1, "cache_salt": "a"}
    raw = loose.embeddings.with_raw_response.create(model=SMOL, input=ids, extra_body=how)
    assert isinstance(json.loads(raw.content)["data"][0]["embedding"], str)
    assert np.allclose([x.embedding for x in raw.parse().data], torch.stack(truth), atol=1e-3)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": -1}, "temperature"),
        ({"temperature": 1e300}, "temperature"),
        ({"max_tokens": "many"}, "max_tokens"),
        ({"max_tokens": 2**40}, "max_tokens"),
        ({"n": 17}, "n"),
        ({"n": 3, "best_of": 2}, "best_of"),
        ({"stop": ["a"] * 33}, "stop"),
        ({"logit_bias": {"sea": 1}}, "logit_bias"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"store": True}, "store"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": user([{"type": "image_url", "image_url": {}}])}, "messages[0].content[0]"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [CLOCK], "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
        ({"tools": [CLOCK], "guided_regex": "a"}, "tools"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "response_format"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_field_is_a_400_that_names_it(api, fields, param, stream):
    with pytest.raises(openai.BadRequestError) as raised:
        api.chat.completions.create(
            model=SMOL, messages=user("a"), stream=stream, extra_body=fields
        )
    assert (raised.value.type, raised.value.param) == ("invalid_request_error", param)


@pytest.mark.parametrize(
    ("prompt", "code"),
    [
        *(
            (x, "invalid_request")
            for x in ("", [], [[]], [1, "a"], [5, -1], [2**40], ["a", [10**6]])
        ),
        ([5] * 9000, "context_length_exceeded"),
        ("sea " * 200_000, "context_length_exceeded"),
    ],
    ids=lambda value: str(value)[:15],
)
def test_a_bad_prompt(api, prompt, code):
    for create, field in ((api.completions.create, "prompt"), (api.embeddings.create, "input")):
        with pytest.raises(openai.BadRequestError) as raised:
            create(model=SMOL, **{field: prompt})
        assert raised.value.code == code
