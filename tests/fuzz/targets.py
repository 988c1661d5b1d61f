"""Each target takes bytes, and must return or raise one of Nereid's own errors."""

import asyncio
import json
import struct
from argparse import Namespace
from collections.abc import Callable
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile
from types import SimpleNamespace
from typing import NamedTuple

import msgspec
import numpy as np
import tokenizers

import nereid_client
from nereid.backend import tensors
from nereid.backend.inputs import RequestInputs
from nereid.backend.vllm.sampling import NAMES, read_sampling
from nereid.cli.batch.rows import KEYS, PromptFile
from nereid.errors import InvalidRequest, NereidError, StartupError
from nereid.gateway import tgi
from nereid.gateway.anthropic import routes as messages
from nereid.gateway.api_error import ApiError
from nereid.gateway.bodies import parse_json
from nereid.gateway.openai import chat, completions, embeddings
from nereid.gateway.openai.responses import routes as responses
from nereid.gateway.tools.syntax import SYNTAXES
from nereid.gateway.vocabulary import Vocabulary
from nereid.model.gguf.header import read_header
from nereid.model.weights.rules import RuleTable, read_rules
from nereid.serving import protocol
from nereid.text.chat_format import CALL_FORMS
from nereid.text.lark import MARK
from nereid.text.tokenizer import Tokenizer, TokenizerData
from nereid_client import ReplyParser, wire
from nereid_client.embeddings import requests_for
from support.replies import card_of, contents, context_for, parsed

ROUTES = {
    "chat": chat.chat,
    "completions": completions.complete,
    "embeddings": embeddings.embed,
    "responses": responses.create,
    "messages": messages.create,
    "tgi": tgi.generate_either,
}
INPUTS = [*tensors.PROMPT_OPTIONS, *tensors.PARAMETERS]
INPUTS += [tensors.TEXT_INPUT, tensors.MESSAGES, tensors.INPUT_IDS]


class Target(NamedTuple):
    run: Callable[[bytes], None]
    seeds: list[bytes]
    words: list[str]  # for the fuzzer to insert
    is_json: bool = False


def gguf_header(data):
    with _file(data) as path, suppress(StartupError):
        read_header(path.name, path.with_name)


def rules_file(data):
    with _file(data) as path, suppress(StartupError):
        for rule in read_rules(str(path)):
            rule.matches("model.layers.12.self_attn.q_proj")


def batch_rows(data):
    with _file(data) as path, suppress(NereidError):
        for row in PromptFile(Namespace(input=str(path), encoding=None, input_format=None)):
            with suppress(InvalidRequest, nereid_client.InvalidRequest):
                wire.make_request(*row.request({}), stream=False)


def tool_calls(data):
    """Also, however the text is cut up, the result must be the same."""

    text = data.decode(errors="replace")
    for form in CALL_FORMS:
        card = card_of(call_form=form)
        whole, in_pieces = (
            contents(parsed(ReplyParser(card, _TOOLS), pieces))
            for pieces in ([text], [text[at : at + 3] for at in range(0, len(text), 3)] or [""])
        )
        msgspec.json.encode(whole)
        assert in_pieces == whole


class Sent(Exception):
    """The request was read, and has become one for Triton."""


class Model:
    def __init__(self, seed):
        self._form, self.client = list(CALL_FORMS)[seed % len(CALL_FORMS)], self

    async def card(self, max_age=None):
        return card_of(call_form=self._form, thought_marks=("<think>", "</think>"))

    async def tokenize(self, prompt, options):
        raise Sent

    async def vocabulary(self):
        return Vocabulary([])

    async def run(self, prompts, options, arrived, stream):
        for prompt in prompts:
            wire.make_request(prompt, options, stream)
        raise Sent

    async def embed(self, prompts, options, arrived):
        list(requests_for(prompts, options))
        raise Sent


def request_body(data):
    refusals = (ApiError, nereid_client.InvalidRequest, nereid_client.DeadlineExceeded)

    async def to_each_route():
        for handler in ROUTES.values():
            with suppress(*refusals, Sent):
                await handler(context_for(parse_json(data), Model(len(data))))

    asyncio.run(to_each_route())


def vllm_sampling(data):
    with suppress(InvalidRequest):
        _assert_reaches_the_engine([1], read_sampling(data.decode(errors="replace"), False)[0])


def input_tensors(data):
    """Each tensor is a byte for its name, one for its size, and its contents."""
    arrays = {}
    while len(data) > 2:
        spec, raw, data = INPUTS[data[0] % len(INPUTS)], data[2 : 2 + data[1]], data[2 + data[1] :]
        if spec.type == "STRING":
            array = np.array(raw.split(b"\0"), object)
        else:
            array = np.frombuffer(raw.ljust(len(raw) // 8 * 8 + 8, b"\0"), spec.dtype)
        arrays[spec.name] = array[None, : None if spec.rank else 1]
    given = [SimpleNamespace(name=n.__str__, as_numpy=x.copy) for n, x in arrays.items()]
    with suppress(InvalidRequest):
        inputs = RequestInputs(SimpleNamespace(inputs=lambda: given), 1000)
        options, _ = inputs.parameters()
        _assert_reaches_the_engine(inputs.tokens(_tokenizer()).run(), options)


def _assert_reaches_the_engine(prompt, options):
    message = protocol.Submit("1", prompt, options)
    assert protocol.DECODER.decode(msgspec.msgpack.encode(message)) == message


@cache
def _tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1}, unk_token="?"))
    return Tokenizer(TokenizerData(words.to_str(), "{{ messages[0].content }}", {}, 100))


@contextmanager
def _file(data):
    with NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        yield Path(file.name)


def gguf_file(fields, tensors=()):
    """`fields` maps a key to its type's number and its value's bytes."""
    data = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(fields))
    for key, (kind, value) in fields.items():
        data += _sized(key.encode()) + struct.pack("<I", kind) + value
    for name, shape in tensors:
        data += _sized(name.encode()) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, 0, 0)
    return data + bytes(96)


def _sized(text):
    return struct.pack("<Q", len(text)) + text


def _tensor(name, contents):
    return bytes([[spec.name for spec in INPUTS].index(name), len(contents)]) + contents


def _json(*values):
    return [json.dumps(value).encode() for value in values]


_FIELDS = {
    "general.architecture": (8, _sized(b"gemma3")),
    "general.alignment": (4, struct.pack("<I", 32)),
    "split.no": (2, struct.pack("<H", 0)),
    "split.count": (2, struct.pack("<H", 1)),
    "tokenizer.ggml.tokens": (9, struct.pack("<IQ", 8, 2) + _sized(b"a") + _sized(b"b")),
    "tokenizer.ggml.scores": (9, struct.pack("<IQ2f", 6, 2, 0, 1)),
}
_USER = [{"role": "user", "content": [{"type": "text", "text": "a"}]}]
_CALL = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
_TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
_BODIES = (chat.ChatRequest, completions.CompletionRequest, embeddings.EmbeddingRequest)
_BODIES += (responses.ResponsesRequest, messages.MessagesRequest)
TARGETS = {
    "gguf_header": Target(gguf_header, [gguf_file(_FIELDS, [("a.weight", (2, 2))])], [*_FIELDS]),
    "rules_file": Target(
        rules_file,
        [b'[[rule]]\nmodules = ["*.q_proj", "mlp"]\nlayers = [1, "3-7"]\nprecision = "int8"\n'],
        [*RuleTable.__struct_fields__, "[[rule]]", "*"],
    ),
    "batch_rows": Target(
        batch_rows,
        _json({"prompt": "a", "seed": 1}, {"messages": [{"role": "user", "content": "a"}]}),
        sorted(KEYS),
        is_json=True,
    ),
    "tool_calls": Target(
        tool_calls,
        [
            b'a <tool_call>{"name": "f", "arguments": {"a": "}"}}</tool_call>',
            b'[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS][{"arguments": "{}", "name": "g"}]',
            b"<think>a</think><tool_call><function=f><parameter=a>1</parameter></function>",
            b'<|tool_call>call:f{a:<|"|>b<|"|>}<tool_call|><|tool_call_start|>[f(a=1)]',
        ],
        [*sorted({*MARK.findall(str(SYNTAXES))}), '"name"', '"parameters"', '"type": "function", '],
    ),
    "request_body": Target(
        request_body,
        _json(
            {"prompt": ["a", [1]], "logit_bias": {"1": 2}, "guided_choice": ["a"]},
            {"messages": _USER, "tools": _TOOLS, "tool_choice": "required"},
            {"messages": [*_USER, {"role": "assistant", "tool_calls": [_CALL]}], "tools": _TOOLS},
            {"messages": _USER, "response_format": {"type": "json_schema", "json_schema": {}}},
            {"input": [[1, 2], "a"]},
            {"input": _USER, "tools": [{"type": "function", "name": "f", "strict": True}]},
            {"messages": _USER, "tools": [{"name": "f"}], "tool_choice": {"type": "any"}},
            {"inputs": "a", "parameters": {"grammar": {"type": "json", "value": {}}}},
        ),
        [name for x in (*_BODIES, tgi.GenerateParameters) for name in x.__struct_fields__],
        is_json=True,
    ),
    "vllm_sampling": Target(
        vllm_sampling,
        _json({"n": 2, "logit_bias": {"1": 2}, "structured_outputs": {"choice": ["a"]}}),
        [*NAMES, "best_of", "guided_decoding", "json", "regex", "grammar"],
        is_json=True,
    ),
    "input_tensors": Target(
        input_tensors,
        [
            _tensor("text_input", b"a") + _tensor("stop_words", b"a\0b") + _tensor("seed", b"1"),
            _tensor("messages", b'[{"role": "user", "content": "a"}]')
            + _tensor("chat_template_kwargs", b'{"a": 1}'),
        ],
        ["tool_calls", "continue_final_message"],
    ),
}
