"""Finds out how a chat template writes tools, calls and reasoning, by rendering a made-up turn."""

import json
import re
from typing import Any

from nereid.errors import InvalidRequest
from nereid.text.template import Message, run_template
from nereid.text.thoughts import marks_in

# A template's form is the first whose pattern matches its rendered call of `probe_tool`. Each form
# has a reader in nereid_client.parsing, and a grammar in gateway/tools.
CALL_FORMS = {
    "qwen_xml": r"<tool_call>\s*<function=",
    "glm": r"<tool_call>probe_tool\n<arg_key>",
    "glm_compact": r"<tool_call>probe_tool<arg_key>",
    "atem": r"to=probe_tool<\|message\|><atem:function_calls>",
    "gemma": r"<\|tool_call>call:",
    "harmony": r"to=functions\.probe_tool",
    "python_unescaped": r"<\|tool_call_start\|>\[probe_tool\(text='probe_value's'",
    "python": r"<\|tool_call_start\|>|<\|tool_list_start\|>",
    "deepseek_v3": "<\uff5ctool\u2581sep\uff5c>probe_tool",
    "deepseek_v3_1": "probe_tool<\uff5ctool\u2581sep\uff5c>",
    "mistral": r"\[TOOL_CALLS\]probe_tool",
    "mistral_list": r"\[TOOL_CALLS\]\s*\[",
    "hermes": r"<tool_call>\s*\{",
    "llama": r'\{"name": "probe_tool", "parameters": \{"text"',
}
_ARGUMENTS = {"text": "probe_value's"}
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "Any."}}}
_TOOL = {"name": "probe_tool", "description": "probe_purpose", "parameters": _PARAMETERS}
_QUESTION = [{"role": "user", "content": "probe_question"}]
_THOUGHT = {key: f"probe_{key}." for key in ("reasoning_content", "reasoning", "thinking")}


def chat_format(
    template: str | None, special_tokens: dict[str, Any], is_for_tools: bool = False
) -> dict[str, Any]:
    """The fields of the client's `ChatFormat`. `is_for_tools` marks the one named tool_use."""

    def rendered(messages: list[Message]) -> str:
        tools = [{"type": "function", "function": _TOOL}]
        try:
            return run_template(template or "", messages, special_tokens | {"tools": tools})
        except InvalidRequest:
            return ""

    as_object, as_text = (rendered(_tool_turn(x, 1)) for x in (_ARGUMENTS, json.dumps(_ARGUMENTS)))
    needs_text = "probe_value" not in as_object and "probe_value" in as_text
    turn = as_text if needs_text else as_object or rendered(_QUESTION)
    two_calls = rendered(_tool_turn(json.dumps(_ARGUMENTS) if needs_text else _ARGUMENTS, 2))
    form = next((name for name, sign in CALL_FORMS.items() if re.search(sign, turn)), None)
    answer = rendered([*_QUESTION, {"role": "assistant", "content": "probe_answer"} | _THOUGHT])
    found = {
        "reasoning_key": next((key for key, x in _THOUGHT.items() if x in turn + answer), None),
        "thought_marks": marks_in(template or ""),
    }
    if form is None:  # the gateway then teaches the model Hermes's form
        # Unless the template is there to show tools, and writes no calls that would be misread.
        return found | {"shows_tools": is_for_tools and "probe_value" not in turn}
    return found | {
        "call_form": form,
        "shows_tools": "probe_purpose" in turn,
        "shows_calls": "probe_value" in turn,
        "shows_parallel_calls": two_calls.count("probe_value") == 2,
        "takes_arguments_as_text": needs_text,
    }


def _tool_turn(arguments: Any, count: int) -> list[Message]:
    ids, name = [f"probe000{at}" for at in range(count)], _TOOL["name"]
    function = {"name": name, "arguments": arguments}
    calls = [{"id": x, "type": "function", "function": function} for x in ids]
    return [
        *_QUESTION,
        {"role": "assistant", "content": "", "tool_calls": calls} | _THOUGHT,
        *({"role": "tool", "content": "done", "tool_call_id": x, "name": name} for x in ids),
    ]
