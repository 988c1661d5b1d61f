"""The chat route, before a model that says what it is told to."""

import asyncio
import json
from dataclasses import replace

import msgspec
import pytest

from nereid.gateway import tgi
from nereid.gateway.anthropic import routes as messages
from nereid.gateway.api_error import ApiError
from nereid.gateway.openai.chat import ChatRequest, chat
from nereid.gateway.openai.guides import ResponseFormat
from nereid.gateway.vocabulary import Vocabulary
from nereid.text.thoughts import HARMONY, THINK
from nereid_client import Completion, Token
from support.replies import card_of, context_for

SPECIAL = [
    "<|im_start|>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "<|channel|>",
    "<|message|>",
    "<|end|>",
    "<|start|>",
    "</s>",
]
SCHEMA = {"type": "object", "properties": {"file": {"type": "string", "format": "path"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
HEAD = '{"name": "f", "arguments": '


class Model:
    def __init__(self, pieces=("a",), reason="eos", **chat_format):
        self.pieces, self.reason, self.chat_format = pieces, reason, chat_format

    async def card(self):
        return card_of(**self.chat_format)

    async def vocabulary(self):
        return Vocabulary([Token(x.encode(), x in SPECIAL) for x in self.pieces])

    async def run(self, prompts, options, arrived, stream):
        (self.messages,), self.options = prompts, options
        return self._replies()

    async def _replies(self):
        yield 0, Completion("".join(self.pieces), list(range(len(self.pieces))), self.reason, 1, 0)

    def ask(self, settings=None, **fields):
        body = {"messages": [{"role": "user", "content": "a"}], "tools": TOOLS} | fields
        exchange = context_for(body, self, **settings or {})
        return json.loads(msgspec.json.encode(asyncio.run(chat(exchange))))["choices"][0]


@pytest.mark.parametrize(
    ("text", "is_parallel", "reason"),
    [
        (HEAD + '{"file": "', True, "stop"),
        (HEAD + "{}", True, "tool_calls"),
        (HEAD + "{}}" + HEAD + "{", True, "stop"),
        (HEAD + "{}}" + HEAD + "{", False, "tool_calls"),
        ('{"name": "f"}', True, "tool_calls"),
    ],
)
def test_only_a_closed_call_finishes_with_tool_calls(text, is_parallel, reason):
    assert Model([text], "stop").ask(parallel_tool_calls=is_parallel)["finish_reason"] == reason


def test_a_forced_call_is_not_stopped_and_is_never_content():
    model = Model(['[{"name'], "length")
    choice = model.ask(tool_choice="required", stop="}", stop_token_ids=[5])
    assert (choice["message"]["content"], choice["finish_reason"]) == ("", "length")
    assert (model.options["stop_words"], model.options["stop_token_ids"]) == (None, None)


@pytest.mark.parametrize("guide", [{"guided_regex": "a"}, {"structured_outputs": {"regex": "a"}}])
def test_a_guide_beside_a_forced_call_is_refused(guide):
    with pytest.raises(ApiError, match=f"^{next(iter(guide))}: "):
        Model().ask(tool_choice="required", **guide)


def test_special_tokens_are_content_only_if_asked_for():
    model = Model(["a", "<|im_start|>", "b", "[TOOL_CALLS]", "f", "[ARGS]", "{}"])
    message = model.ask()["message"]
    assert (message["content"], len(message["tool_calls"])) == ("ab", 1)
    assert model.ask(skip_special_tokens=False)["message"]["content"] == "a<|im_start|>b"


def test_tgis_older_form_of_a_tool_is_the_same_tool():
    new, old = Model(), Model()
    new.ask(tool_choice="required")
    tools = [{"type": "function", "function": {"name": "f", "arguments": SCHEMA}}]
    old.ask(tool_choice="required", tools=tools)
    assert (old.messages, old.options) == (new.messages, new.options)
    assert json.dumps(SCHEMA) in old.messages[0]["content"]
    assert '"file":{"type":"string"}' in old.options["guided_decoding_guide"]


def test_a_call_that_was_cut_short_can_be_history():
    call = {"id": None, "function": {"name": "f", "arguments": '{"file'}}
    model = Model()
    model.ask(messages=[{"role": "assistant", "tool_calls": [call]}], tools=None)
    assert json.dumps(call["function"]) in model.messages[0]["content"]


@pytest.mark.parametrize(("max_tokens", "kept"), [(None, 99), (10, 90), (98, 50), (5000, 50)])
def test_truncating_to_what_fits_keeps_half_the_context_at_least(max_tokens, kept):
    model = Model()
    model.ask(truncate_prompt_tokens=-1, max_tokens=max_tokens)
    assert model.options["truncate"] == kept


def inner_fields(kind):
    for field in getattr(kind, "fields", ()):
        yield field
        yield from inner_fields(field.type)
    for inner in (*getattr(kind, "types", ()), getattr(kind, "item_type", None)):
        yield from inner_fields(inner) if inner else ()


@pytest.mark.parametrize("body", [ChatRequest, ResponseFormat, tgi.GenerateParameters])
def test_a_null_is_unset_at_any_depth(body):
    for outer in msgspec.inspect.type_info(body).fields:  # whose own nulls `read_as` drops
        for field in inner_fields(outer.type):
            assert field.required or getattr(field.type, "includes_none", False), field.name


def test_reasoning_in_the_history_has_two_names_and_may_be_inline():
    sent = []
    for fields in (
        {"reasoning": "Hm.", "content": "Yes."},
        {"reasoning_content": "Hm.", "content": "Yes."},
        {"content": "<think>\nHm.\n</think>\n\nYes."},
    ):
        model = Model(thought_marks=THINK, reasoning_key="reasoning_content")
        model.ask(messages=[{"role": "assistant"} | fields], tools=None)
        sent.append(model.messages)
    assert sent[0] == sent[1] == sent[2]
    assert (sent[0][0]["reasoning_content"], sent[0][0]["content"]) == ("Hm.", "Yes.")


@pytest.mark.parametrize(
    ("setting", "fields", "content", "reasoning"),
    [
        ("inline", {}, "<think>Hm.</think> Yes.", None),
        ("separate", {}, "Yes.", "Hm."),
        ("separate", {"separate_reasoning": False}, "<think>Hm.</think> Yes.", None),
        ("inline", {"include_reasoning": False}, "Yes.", None),
    ],
)
def test_where_reasoning_is_returned(setting, fields, content, reasoning):
    model = Model(["<think>", "Hm.", "</think>", " Yes."], thought_marks=THINK)
    message = model.ask({"reasoning": setting}, tools=None, **fields)["message"]
    assert (message["content"], message.get("reasoning")) == (content, reasoning)


def test_harmonys_special_tokens_are_read_and_a_format_goes_in_its_final_channel():
    pieces = ["<|channel|>", "analysis", "<|message|>", "Hm.", "<|end|>", "<|start|>", "assistant"]
    pieces += ["<|channel|>", "final", "<|message|>", "{}"]
    model = Model(pieces, call_form="harmony", thought_marks=HARMONY)
    message = model.ask(tools=None, response_format={"type": "json_object"})["message"]
    assert (message["content"], message["reasoning"]) == ("{}", "Hm.")
    assert 'start: <[7]> "final" <[9]>' in model.options["guided_decoding_guide"]


class Reciting(Model):
    """As the server does, it leaves a closing EOS out of the text."""

    starts_in_thought, has_thought_options = False, True

    async def card(self):
        return replace(await super().card(), has_thought_options=self.has_thought_options)

    async def _replies(self):
        async for index, reply in super()._replies():
            text = "".join(self.pieces[:-1])
            yield index, replace(reply, text=text, starts_in_thought=self.starts_in_thought)


def test_text_that_spells_the_name_of_the_eos_is_kept():
    model = Reciting(["<", "s>old</", "s>", "</s>"], thought_marks=THINK)
    assert model.ask(tools=None)["message"]["content"] == "<s>old</s>"


def test_what_a_guide_holds_from_the_first_token_is_all_content():
    plain = Reciting(["<think>a</think>b", "</s>"])
    assert plain.ask(tools=None, guided_regex=".*")["message"]["content"] == "<think>a</think>b"
    older = Reciting(["{}", "</s>"], thought_marks=THINK)
    older.starts_in_thought, older.has_thought_options = True, False
    choice = older.ask(tools=None, response_format={"type": "json_object"})
    assert choice["message"]["content"] == "{}"


@pytest.mark.parametrize(
    ("arguments", "given"),
    [
        ('{"file": "a\n\tb"}', {"file": "a\n\tb"}),
        ("{'file': 1}", {"INVALID_JSON": "{'file': 1}"}),
        ('{"file": "a\\\nb"}', {"INVALID_JSON": '{"file": "a\\\nb"}'}),
    ],
)
def test_a_tool_use_block_loses_no_arguments_that_are_not_quite_json(arguments, given):
    body = {"messages": [{"role": "user", "content": "a"}], "tools": [{"name": "f"}]}
    reply = asyncio.run(messages.create(context_for(body, Model([HEAD + arguments + "}"]))))
    assert [block["input"] for block in reply["content"]] == [given]
