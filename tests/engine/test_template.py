import json
import shutil

import pytest

from nereid import InvalidRequest
from nereid.model.checkpoint import open_checkpoint
from nereid.options import PromptOptions
from nereid.text.prompts import parse_messages
from nereid.text.template import render
from nereid.text.tokenizer import Tokenizer
from support.models import user

TURNS = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}|{% endfor %}"
EMPTY_BLOCK = "<think>\n\n</think>\n\n"
# Like Qwen3's, which reads the variable; like R1's, which always thinks; and one that does neither.
SWITCHED = TURNS + "A:{% if enable_thinking is false %}{{ '" + EMPTY_BLOCK + "' }}{% endif %}"
ALWAYS = TURNS + "A:{{ '<think>\\n' }}"
SILENT = TURNS + "A:"


@pytest.mark.parametrize("template", [SWITCHED, ALWAYS, SILENT])
def test_thinking_is_forced_or_suppressed_whatever_the_template_does(template):
    assert render(template, {}, user("Q"), PromptOptions(thinking=True)) == "Q|A:<think>\n"
    assert render(template, {}, user("Q"), PromptOptions(thinking=False)) == "Q|A:" + EMPTY_BLOCK


def test_a_model_that_does_not_think(smol_tokenizer):
    template = smol_tokenizer.chat_template
    plain = render(template, {}, user("Q"), PromptOptions())
    assert render(template, {}, user("Q"), PromptOptions(thinking=False)) == plain
    with pytest.raises(InvalidRequest, match=r"thinking: .* no thinking block"):
        render(template, {}, user("Q"), PromptOptions(thinking=True))


@pytest.mark.parametrize(
    "given",
    [
        {"add_generation_prompt": False},
        {"continue_final_message": True},
        {"add_generation_prompt": True, "tools": [{"name": "tide"}], "mood": "calm"},
    ],
)
def test_arguments_do_what_they_do_in_transformers(smol_tokenizer, given):
    template = "{{ mood }}{{ tools | tojson }}" + smol_tokenizer.chat_template
    messages = [*user("Q"), {"role": "assistant", "content": "Well,"}]
    expected = smol_tokenizer.apply_chat_template(
        messages, chat_template=template, tokenize=False, **given
    )
    how = PromptOptions(chat_template_kwargs=json.dumps(given))
    assert render(template, {}, messages, how) == expected


@pytest.mark.parametrize("text", ["[1]", "{", '{"chat_template": "{{ 7 * 7 }}"}'])
def test_bad_arguments_are_refused(text):
    with pytest.raises(InvalidRequest, match="chat_template_kwargs: "):
        render(SILENT, {}, user("Q"), PromptOptions(chat_template_kwargs=text))


def test_a_tool_call_needs_no_content():
    calls = [{"role": "assistant", "content": None, "tool_calls": [{"name": "tide"}]}]
    assert parse_messages("\ufeff" + json.dumps(calls)) == calls
    with pytest.raises(InvalidRequest, match="content"):
        parse_messages('[{"role": "assistant", "content": null}]')


def test_a_checkpoint_saved_by_a_windows_editor_gives_the_same_prompt(tmp_path, tiny):
    shutil.copytree(tiny[0], tmp_path, dirs_exist_ok=True)
    for path in [*tmp_path.glob("*.json"), tmp_path / "chat_template.jinja"]:
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    saved, clean = (Tokenizer(open_checkpoint(str(f)).tokenizer) for f in (tmp_path, tiny[0]))
    assert saved.encode(user("the sea")) == clean.encode(user("the sea"))
