"""Responses, Messages and reasoning through a real server, whose model is scripted to call."""

import json
import re
import shutil
import urllib.error
import urllib.request

import openai
import pytest
import transformers
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from nereid_client import Client, ReplyParser
from support import agent_model as script
from support.agent_model import ANSWER, QUESTION, RESULT, THOUGHT, TOOL
from support.models import user
from support.server import serving
from support.templates import published_templates

KEY = "open-sesame"
CHAT_TOOLS = [{"type": "function", "function": TOOL}]
RESPONSES_TOOLS = [{"type": "function", **TOOL}]
MESSAGES_TOOLS = [
    {"name": "tide", "description": TOOL["description"], "input_schema": TOOL["parameters"]}
]
PORT = {"port": "29200"}
HOUR = {"type": "object", "properties": {"hour": {"const": 12}}, "required": ["hour"]}
HOUR |= {"additionalProperties": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("agents")


@pytest.fixture(scope="module")
def tokenizer(folder):
    return script.save_agent_model(folder / "published")


@pytest.fixture(scope="module")
def server(folder, tokenizer):
    """The checkpoint's own template is replaced, by a file as a Windows editor saves it."""
    model = shutil.copytree(folder / "published", folder / "model")
    (model / "chat_template.jinja").write_text("{{ raise_exception('not this one') }}")
    template = folder / "own.jinja"
    template.write_text(published_templates()["qwen3_8"], encoding="utf-8-sig", newline="\r\n")
    flags = [f"--chat-template={template}", "--served-model-name=parrot", "--gateway-workers=2"]
    flags += ["--stream-interval-ms=0", "--context-length=8192", "--speculation=off"]
    with serving(folder, model, *flags, NEREID_API_KEY=KEY) as started:
        yield started


@pytest.fixture
def api(server):
    how = {"max_retries": 0, "timeout": 120, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{server.api_url}/v1", api_key=KEY, **how) as client:
        yield client


@pytest.fixture
def post(server):
    """Gives a response's JSON, or a stream's events. Each call connects anew."""

    def send(path, body=None, status=200, key=KEY):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(server.api_url + path, data, {"x-api-key": key})
        try:
            response = urllib.request.urlopen(request, timeout=120)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            text, kind = response.read().decode(), response.headers["content-type"]
        assert response.status == status, text
        if kind != "text/event-stream":
            return json.loads(text) if kind == "application/json" else text
        events = [(name, json.loads(x)) for name, x in re.findall("event: (.*)\ndata: (.*)", text)]
        assert all(name == event["type"] for name, event in events)
        return [event for _, event in events]

    return send


def ids_of(tokenizer, messages, **variables):
    how = {"add_generation_prompt": True, "return_dict": False}
    return tokenizer.apply_chat_template(messages, **how | variables)


def chat(api, messages, stream=False, **fields):
    asked = {"model": "parrot", "messages": messages, "temperature": 0, "max_tokens": 200}
    if not stream:
        return api.chat.completions.create(**asked, extra_body=fields)
    fields["stream_options"] = {"include_usage": True}
    with api.chat.completions.stream(**asked, extra_body=fields) as events:
        return events.get_final_completion()


HISTORY = [
    *user(QUESTION),
    {
        "role": "assistant",
        "content": "",
        "reasoning_content": THOUGHT,
        "tool_calls": [{"type": "function", "function": {"name": "tide", "arguments": PORT}}],
    },
    {"role": "tool", "content": RESULT},
]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("is_apart", [False, True])
def test_a_chat_has_reasoning_inline_unless_asked(api, tokenizer, stream, is_apart):
    fields = {"tools": CHAT_TOOLS, "separate_reasoning": is_apart or None}
    first = chat(api, user(QUESTION), stream, **fields)
    (choice,) = first.choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", PORT)
    assert (choice.message.content or "") == ("" if is_apart else f"{THOUGHT}\n</think>")
    assert getattr(choice.message, "reasoning_content", None) == (THOUGHT if is_apart else None)
    assert first.usage.completion_tokens_details.reasoning_tokens == 2
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    second = chat(api, [*user(QUESTION), choice.message, result], stream, **fields)
    assert second.choices[0].message.content.endswith(ANSWER)
    assert second.usage.prompt_tokens == len(ids_of(tokenizer, HISTORY, tools=CHAT_TOOLS))


@pytest.mark.parametrize(
    ("fields", "variables"),
    [
        ({"reasoning_effort": "none"}, {"enable_thinking": False}),
        ({"reasoning_effort": "high"}, {"reasoning_effort": "xhigh"}),
        ({"reasoning_effort": "minimal"}, {"reasoning_effort": "low"}),
        ({"enable_thinking": False}, {"enable_thinking": False}),
        ({"thinking": {"type": "disabled"}}, {"enable_thinking": False}),
        ({"thinking": True, "cache_prompt": True, "repeat_penalty": 1.1}, {}),
        ({"reasoning": {"effort": "low"}}, {"reasoning_effort": "low"}),
    ],
    ids=str,
)
def test_each_way_to_ask_for_thinking_reaches_the_template(api, tokenizer, fields, variables):
    reply = chat(api, user("a"), return_token_ids=True, max_tokens=1, **fields)
    assert reply.prompt_token_ids == ids_of(tokenizer, user("a"), **variables)


def test_a_late_instruction_and_half_a_surrogate_pair_reach_the_model(post, tokenizer):
    system, late = ({"role": "system", "content": x} for x in ("Be brief.", "In French."))
    messages = [system, *user("cut \ud83e"), late | {"role": "developer"}]
    reply = post(
        "/v1/chat/completions", {"messages": messages, "max_tokens": 1, "return_token_ids": True}
    )
    merged = [system | {"content": "Be brief.\n\nIn French."}, *user("cut \ufffd")]
    assert reply["prompt_token_ids"] == ids_of(tokenizer, merged)


@pytest.mark.parametrize("tools", [None, CHAT_TOOLS])
def test_a_format_holds_from_the_end_of_the_thought(api, tools):
    format = {"type": "json_schema", "json_schema": {"name": "hour", "schema": HOUR}}
    fields = {"response_format": format, "tools": tools, "logit_bias": {"126": 5}}  # 126 is {
    message = chat(api, user(script.FORMATTED), **fields).choices[0].message
    assert (message.reasoning_content, message.content) == ("Not {JSON} yet.", '{"hour": 12}')
    if tools:
        (call,) = chat(api, user(QUESTION), **fields).choices[0].message.tool_calls
        assert json.loads(call.function.arguments) == PORT


def test_a_forced_call_follows_a_thought_that_its_budget_closed(api):
    schema = {"properties": {"port": {"enum": ["Cork"]}}, "required": ["port"]}
    tools = [{"type": "function", "function": {"name": "tide", "parameters": schema}}]
    fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    message = chat(api, user("a"), thinking_budget=3, **fields).choices[0].message
    assert (message.reasoning, message.content) == ("aaa", None)
    assert [x.function.arguments for x in message.tool_calls] == ['{"port": "Cork"}']


def test_a_prompt_past_the_context_is_refused_in_words_that_agents_know(post):
    for text in ("b" * 9000, "b" * 500_000):
        for path, body in [
            ("chat/completions", {"messages": user(text)}),
            ("responses", {"input": text}),
        ]:
            error = post(f"/v1/{path}", body, 400)["error"]
            assert error["message"].startswith("This model's maximum context length is 8192 tokens")
            assert error["code"] == "context_length_exceeded"
        error = post("/v1/messages", {"messages": user(text)}, 400)["error"]
        assert re.fullmatch(r"prompt is too long: .* tokens > 8191 maximum", error["message"])
    assert post("/v1/messages/count_tokens", {"messages": user(text)})["input_tokens"] > 500_000
    huge = "b" * 2_000_000  # over --max-prompt-bytes
    for path, body in [
        ("chat/completions", {"messages": user(huge)}),
        ("responses", {"input": huge}),
    ]:
        words = post(f"/v1/{path}", body, 400)["error"]["message"]
        assert re.match("This model's maximum context length is 8192 tokens.* bytes is over", words)
    words = post("/v1/messages", {"messages": user(huge)}, 400)["error"]["message"]
    assert re.match("prompt is too long: .* bytes is over", words)


def test_ids_of_another_tokenizer_are_refused_with_the_cure(post):
    error = post("/v1/embeddings", {"input": [[9906, 1917]]}, 400)["error"]
    assert "check_embedding_ctx_length=False" in error["message"]


def respond(post, stream, **fields):
    """OpenAI's own types check the response, and each event."""
    reply = post("/v1/responses", {"temperature": 0, "stream": stream, **fields})
    if not stream:
        return Response.model_validate(reply)
    events = list(map(TypeAdapter(ResponseStreamEvent).validate_python, reply))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[0].response.output) == ("response.created", [])
    response = events[-1].response
    assert [x.item for x in events if x.type == "response.output_item.done"] == response.output
    for item in response.output:
        deltas = [x.delta for x in events if x.type.endswith(".delta") and x.item_id == item.id]
        assert "".join(deltas) == (getattr(item, "arguments", None) or item.content[0].text)
    return response


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("history", ["sent", "stored", "referred to"])
def test_a_tool_loop_of_responses(post, tokenizer, stream, history):
    first = respond(post, stream, input=QUESTION, tools=RESPONSES_TOOLS, store=history != "sent")
    thought, call = first.output
    assert (first.status, thought.content[0].text) == ("completed", THOUGHT)
    assert (call.name, json.loads(call.arguments), call.status) == ("tide", PORT, "completed")
    assert first.usage.output_tokens_details.reasoning_tokens == 2
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    fields = {
        "sent": {"input": [*user(QUESTION), *(x.model_dump() for x in first.output), result]},
        "stored": {"input": [result], "previous_response_id": first.id},
        "referred to": {"input": [*user(QUESTION), {"id": thought.id}, {"id": call.id}, result]},
    }
    second = respond(post, stream, tools=RESPONSES_TOOLS, **fields[history])
    assert (second.output_text, second.output[0].content[0].text) == (ANSWER, script.AFTERTHOUGHT)
    assert second.usage.input_tokens == len(ids_of(tokenizer, HISTORY, tools=CHAT_TOOLS))


def test_a_stored_response_is_found_by_every_worker_until_it_is_deleted(api, post):
    made = api.responses.create(input=QUESTION, tools=RESPONSES_TOOLS, instructions="Be brief.")
    assert {post(f"/v1/responses/{made.id}")["output"][1]["id"] for _ in range(20)} == {
        made.output[1].id
    }
    api.responses.delete(made.id)
    unstored = api.responses.create(input="a", store=False, max_output_tokens=1)
    for gone in (made, unstored):
        error = post("/v1/responses", {"previous_response_id": gone.id}, 404)["error"]
        assert error["code"] == "previous_response_not_found"


def test_responses_with_a_format_or_cut_short(post):
    text = {"format": {"type": "json_schema", "name": "hour", "schema": HOUR}}
    assert respond(post, True, input=script.FORMATTED, text=text).output_text == '{"hour": 12}'
    cut = respond(post, True, input=QUESTION, tools=RESPONSES_TOOLS, max_output_tokens=4)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [x.status for x in cut.output] == ["completed", "incomplete"]


def test_a_stream_that_fails_ends_with_its_apis_own_events(post):
    # After the thought, the format needs a token that is forbidden.
    asked = {"input": "a", "stream": True, "thinking_budget": 2, "bad_words": ["{"]}
    *_, error, failed = post("/v1/responses", asked | {"text": {"format": {"type": "json_object"}}})
    for event in (error, failed):
        TypeAdapter(ResponseStreamEvent).validate_python(event)
    assert (error["type"], failed["response"]["status"]) == ("error", "failed")


def message(post, stream, **fields):
    """From a stream, it is put together as Anthropic's package does."""
    reply = post("/v1/messages", {"max_tokens": 99, "temperature": 0, "stream": stream, **fields})
    if not stream:
        return reply
    start, *events, ending, stop = reply
    assert (start["type"], ending["type"], stop) == (
        "message_start",
        "message_delta",
        {"type": "message_stop"},
    )
    blocks, arguments = start["message"]["content"], ""
    for event in events:
        if event["type"] == "content_block_start":
            blocks.append(event["content_block"])
        assert event["index"] == len(blocks) - 1
        for key, text in event.get("delta", {}).items():
            if key == "partial_json":
                arguments += text
            elif key != "type":
                blocks[-1][key] += text
        if event["type"] == "content_block_stop" and arguments:
            blocks[-1]["input"], arguments = json.loads(arguments), ""
    return start["message"] | ending["delta"] | {"usage": ending["usage"]}


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_of_messages(post, tokenizer, stream):
    question = user([{"type": "text", "text": QUESTION, "cache_control": {"type": "ephemeral"}}])
    first = message(post, stream, messages=question, tools=MESSAGES_TOOLS)
    thought, call = first["content"]
    assert (first["stop_reason"], thought["thinking"], call["input"]) == ("tool_use", THOUGHT, PORT)
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": RESULT}
    history = [*question, {"role": "assistant", "content": first["content"]}, *user([result])]
    second = message(post, stream, messages=history, tools=MESSAGES_TOOLS)
    assert (second["stop_reason"], second["content"][1]) == (
        "end_turn",
        {"type": "text", "text": ANSWER},
    )
    count = post("/v1/messages/count_tokens", {"messages": history, "tools": MESSAGES_TOOLS})
    read, cached = (second["usage"][x] for x in ("input_tokens", "cache_read_input_tokens"))
    assert (
        read + cached == count["input_tokens"] == len(ids_of(tokenizer, HISTORY, tools=CHAT_TOOLS))
    )
    assert cached > read


def test_the_ends_of_a_message(post):
    off = {"messages": user("a"), "thinking": {"type": "disabled"}}
    stopped = message(post, True, stop_sequences=["b", "aaa"], **off)
    assert (stopped["stop_reason"], stopped["stop_sequence"], stopped["content"]) == (
        "stop_sequence",
        "aaa",
        [],
    )
    cut = message(post, False, max_tokens=4, **off)
    assert (cut["stop_reason"], cut["content"][0]["text"]) == ("max_tokens", "aaaa")
    thinking = {"type": "enabled", "budget_tokens": 2}
    thought, text = message(post, False, messages=user("a"), thinking=thinking)["content"]
    assert (thought["thinking"], set(text["text"])) == ("aa", {"a"})
    begun = [*user("a"), {"role": "assistant", "content": "Well, High tide"}]
    assert message(post, False, messages=begun)["content"][0]["text"] == " is at noon."


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        ("responses", {"tools": [{"type": "web_search"}]}, "tools[0].type: * 'web_search'"),
        ("responses", {"input": [{"type": "computer_call"}]}, "input[0].type: * 'computer_call'"),
        ("responses", {"input": user([{"type": "input_file"}])}, "input[0].content[0]: *"),
        ("responses", {"input": [{"type": "function_call"}]}, "input[0].call_id: it is required"),
        ("responses", {"input": []}, "input: it is required"),
        ("responses", {"background": True}, "background: *"),
        ("responses", {"reasoning": {"exclude": True}}, "reasoning.exclude: *"),
        (
            "responses",
            {"text": {"format": {"type": "json_schema", "schema": {"not": {}}}}},
            "text.format: *",
        ),
        (
            "messages",
            {"tools": [{"type": "web_search_20250305"}]},
            "tools[0].type: * 'web_search_20250305'",
        ),
        (
            "messages",
            {"messages": user([{"type": "tool_result"}])},
            "messages[0].content[0].tool_use_id: *",
        ),
        ("messages", {"tool_choice": {"type": "any"}}, "tool_choice: *"),
        ("messages", {"stop_sequences": ["a"] * 33}, "stop_sequences: *"),
        ("messages", {"container": "a"}, "container: *"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_not_served_is_refused_by_name(post, path, fields, words):
    body = {"input": "a"} if path == "responses" else {"messages": user("a")}
    reply = post(f"/v1/{path}", body | fields | {"stream": True}, 400)
    assert re.fullmatch(re.escape(words).replace(r"\*", ".*"), reply["error"]["message"])
    assert reply["error"]["type"] == "invalid_request_error"
    assert reply.get("type") == ("error" if path == "messages" else None)


def test_anthropics_errors_for_a_key_and_a_model(post):
    body = {"messages": user("a")}
    assert post("/v1/messages", body, 401, key="other")["error"]["type"] == "authentication_error"
    assert post("/v1/messages", body | {"model": "x"}, 404)["error"]["type"] == "not_found_error"


def test_each_turn_of_a_long_tool_loop_reads_the_one_before_from_the_cache(api):
    asked = {"tools": RESPONSES_TOOLS, "temperature": 0, "extra_body": {"cache_salt": "loop"}}
    before = api.responses.create(input=QUESTION, **asked)
    for _ in range(10):
        output = {"type": "function_call_output", "call_id": before.output[-1].call_id}
        items = [output | {"output": "Ask again."}, *user(QUESTION)]
        after = api.responses.create(input=items, previous_response_id=before.id, **asked)
        page = 16  # only whole pages are shared
        assert after.usage.input_tokens_details.cached_tokens > before.usage.total_tokens - 2 - page
        before = after


def test_tritons_own_clients_get_the_same_calls_and_reasoning(server):
    asked = {"chat_template_kwargs": {"tools": CHAT_TOOLS}, "skip_special_tokens": False}
    with Client(server.url, api_key=KEY) as client:
        card, messages = client.describe(), user(QUESTION)
        turn = ReplyParser(card, CHAT_TOOLS).parse(client.generate(messages, **asked))
        assert (turn.reasoning, turn.text, json.loads(turn.calls[0].arguments)) == (
            THOUGHT,
            "",
            PORT,
        )
        messages += [turn.as_message(), {"role": "tool", "content": RESULT}]
        parser = ReplyParser(card, CHAT_TOOLS)
        events = [x for part in client.stream(messages, **asked) for x in parser.feed(part)]
    last = type(turn).from_events(events)
    assert (last.reasoning, last.text, last.calls) == (script.AFTERTHOUGHT, ANSWER, [])


def test_tokens_as_vllm_gives_them(post, tokenizer):
    text = "the sea, é 🦀"
    for adds in (None, False):
        ids = tokenizer.encode(text, add_special_tokens=adds is None)
        asked = {"prompt": text, "add_special_tokens": adds}
        found = post("/tokenize", asked | {"return_token_strs": True})
        assert (found["tokens"], found["count"], found["max_model_len"]) == (ids, len(ids), 8192)
        assert " the" in found["token_strs"]
        assert post("/detokenize", {"tokens": ids}) == {"prompt": tokenizer.decode(ids)}
        (choice,) = post(
            "/v1/completions", asked | {"return_token_ids": True, "max_tokens": 2, "temperature": 0}
        )["choices"]
        assert (choice["prompt_token_ids"], choice["token_ids"]) == (
            ids,
            [tokenizer.vocab["a"]] * 2,
        )
    chatted = post("/tokenize", {"messages": HISTORY, "tools": CHAT_TOOLS})["tokens"]
    assert chatted == ids_of(tokenizer, HISTORY, tools=CHAT_TOOLS)
    assert post("/tokenize", {"prompt": "", "add_special_tokens": False})["tokens"] == []
    assert post("/detokenize", {"tokens": [-1]}, 400)["error"]["param"] == "tokens"


def test_token_ids_in_a_stream(api, tokenizer):
    fields = {"return_token_ids": True, "tools": CHAT_TOOLS, "temperature": 0}
    first, *others = api.chat.completions.create(
        model="", messages=user(QUESTION), stream=True, extra_body=fields
    )
    assert first.prompt_token_ids == ids_of(tokenizer, user(QUESTION), tools=CHAT_TOOLS)
    ids = [x for chunk in others for x in chunk.choices[0].token_ids]
    assert ids == tokenizer.convert_tokens_to_ids([*script.CALLING, "</s>"])


def test_prompt_logprobs_are_transformers(post, tokenizer, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "published")
    ids = tokenizer.encode("a ba")
    truth = model(tokenizer("a ba", return_tensors="pt").input_ids).logits[0].log_softmax(-1)
    asked = {"prompt": ids, "prompt_logprobs": 1, "logprobs": 0, "max_tokens": 1, "temperature": 0}
    (choice,) = post("/v1/completions", asked)["choices"]
    first, *entries = choice["prompt_logprobs"]
    assert (first, len(choice["logprobs"]["top_logprobs"][0])) == (None, 1)
    for entry, token, row in zip(entries, ids[1:], truth, strict=False):
        best = str(int(row.argmax()))
        assert (entry.keys(), entry[best]["rank"]) == ({str(token), best}, 1)
        assert entry[str(token)]["logprob"] == pytest.approx(float(row[token]), abs=1e-3)
    reply = post(
        "/v1/chat/completions", {"messages": user("a"), "prompt_logprobs": 0, "max_tokens": 1}
    )
    assert [int(*x) for x in reply["prompt_logprobs"][1:]] == ids_of(tokenizer, user("a"))[1:]


def test_the_version_and_the_metrics_are_on_the_apis_port(post):
    assert re.fullmatch(r"\d+\.\d+\.\d+", post("/version")["version"])
    assert "# TYPE nereid_requests_running gauge" in post("/metrics")
    assert "\nnereid_gateway_backlog_bytes 0\n" in post("/metrics")
    post("/metrics", status=401, key="other")
