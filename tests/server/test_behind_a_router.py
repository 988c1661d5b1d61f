"""What routers send to a server. `make fleet` runs the routers themselves."""

import json
import urllib.error

import pytest

from support.models import user

ADDED = {"no_stop_trim": False, "return_hidden_states": False, "ignore_eos": False}
ADDED |= {"skip_special_tokens": True, "max_tokens": 2}
ADDED_TO_CHATS = ADDED | {"separate_reasoning": True, "stream_reasoning": True}
ADDED_TO_CHATS |= {"continue_final_message": False, "include_reasoning": True}


def post(server, path, body):
    with server.http(f"/v1/{path}", body, server.api_port) as answer:
        return json.load(answer)


def test_a_chat_is_rendered_as_it_will_be_answered(server, smol_tokenizer):
    body = {"messages": user("Why is the sea salty?")} | ADDED_TO_CHATS
    ids = smol_tokenizer.apply_chat_template(
        body["messages"], add_generation_prompt=True, return_dict=False
    )
    assert post(server, "chat/completions/render", body) == {"token_ids": ids}
    assert post(server, "chat/completions", body)["usage"]["prompt_tokens"] == len(ids)


def test_each_prompt_of_a_completion_is_rendered(server, smol_tokenizer):
    text, given = "The tide went out at dawn", [7, 8, 9, 10, 11]
    body = {"prompt": [text, given], "truncate_prompt_tokens": 4} | ADDED
    expected = [{"token_ids": ids[-4:]} for ids in (smol_tokenizer.encode(text), given)]
    assert post(server, "completions/render", body) == expected
    assert post(server, "completions", body)["usage"]["prompt_tokens"] == 8


def test_a_routers_field_is_refused_if_it_asks_for_something(server):
    with pytest.raises(urllib.error.HTTPError) as refusal:
        post(server, "completions", {"prompt": "a", "return_hidden_states": True})
    assert b"return_hidden_states: this server does not support it" in refusal.value.read()
