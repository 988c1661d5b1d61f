import json
import shutil

import pytest

from nereid import InvalidRequest
from nereid.errors import StartupError
from nereid.model.checkpoint import open_checkpoint, open_model
from nereid.options import PromptOptions
from nereid.settings import Settings
from nereid.text.prompts import parse_messages
from nereid.text.template import render
from nereid.text.tokenizer import Tokenizer
from support.models import sentencepiece_style_tokenizer, user
from support.templates import published_templates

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


@pytest.fixture(params=[True, False], ids=["in files", "in the config"])
def named_templates(request, tmp_path, tiny):
    """A checkpoint with three templates, and transformers' tokenizer of it."""
    shutil.copytree(tiny[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").unlink()
    tokenizer = sentencepiece_style_tokenizer()
    tokenizer.chat_template = {x: TURNS + x for x in ("default", "tool_use", "rag")}
    tokenizer.save_pretrained(tmp_path, save_jinja_files=request.param)
    return tmp_path, tokenizer


@pytest.mark.parametrize("chosen", [None, "rag"])
@pytest.mark.parametrize("tools", [None, [{"name": "tide"}]])
def test_a_named_template_is_chosen_as_in_transformers(named_templates, tools, chosen):
    folder, theirs = named_templates
    ours = Tokenizer(open_model(Settings(model=str(folder), chat_template=chosen)).tokenizer)
    how = PromptOptions(chat_template_kwargs=json.dumps({"tools": tools}))
    expected = theirs.apply_chat_template(user("a"), tools, chat_template=chosen, return_dict=False)
    assert ours.encode(user("a"), how) == expected


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file.*own templates: default"),
        (b"\n", "empty"),
        (b"\xff", "not UTF-8"),
        (b"\n{% if %}", "line 2"),
    ],
)
def test_a_bad_template_file_is_refused_at_the_start(tmp_path, tiny, content, words):
    if content:
        (tmp_path / "own.jinja").write_bytes(content)
    with pytest.raises(StartupError, match=f"chat_template: .*{words}"):
        open_model(Settings(model=str(tiny[0]), chat_template=str(tmp_path / "own.jinja")))


def test_instructions_move_only_if_the_template_refuses_or_drops_them():
    first, late = ({"role": "system", "content": x} for x in ("Be brief.", "In French."))
    for name, template in published_templates().items():
        if name in ("qwen3", "qwen3_8", "gptoss", "gemma", "llama3_1"):
            text = render(
                template, {"bos_token": ""}, [first, *user("Why?"), late], PromptOptions()
            )
            is_in_place = name in ("qwen3", "llama3_1")
            assert text.index("Be brief.") < text.index("In French."), name
            assert (text.index("Why?") < text.index("In French.")) == is_in_place, name
