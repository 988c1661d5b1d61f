"""Puts the tools, and earlier calls and their results, where the model will read them."""

import hashlib
import json
import re
from typing import Any

from nereid.text.template import Message

INSTRUCTIONS = """These functions are available:
<tools>
{tools}
</tools>
To use one, write its name and arguments as JSON, like this:
<tool_call>
{{"name": "the_function", "arguments": {{"an_argument": "its value"}}}}
</tool_call>"""


def with_tools(
    template: str, messages: list[Message], tools: list[Any]
) -> tuple[list[Message], dict[str, Any]]:
    """Returns the messages and the template variables that show the model its tools."""
    if not _has_known_calls(template):
        return _written_out(messages, tools), {}
    if "[TOOL_CALLS]" in template:
        messages = list(map(_with_short_ids, messages))
    return messages, {"tools": tools} if tools else {}


def _has_known_calls(template: str) -> bool:
    """Whether the template shows tools, and teaches a form of call that the parser reads."""
    is_hermes = "<tool_call>" in template and not re.search("<function=|<arg_key>", template)
    is_known = is_hermes or "[TOOL_CALLS]" in template or "ipython" in template
    return is_known and bool(re.search(r"\btools\b", template))


def _with_short_ids(message: Message) -> Message:
    """Hashes tool call ids to 9 letters and digits, as Mistral's templates demand."""

    def short(given: str) -> str:
        return (
            given
            if len(given) == 9 and given.isalnum()
            else hashlib.sha256(given.encode()).hexdigest()[:9]
        )

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id", ""))}
    if calls := message.get("tool_calls"):
        return message | {"tool_calls": [call | {"id": short(call["id"])} for call in calls]}
    return message


def _written_out(messages: list[Message], tools: list[Any]) -> list[Message]:
    """Writes the tools, calls and results into the messages' text, in Hermes's form.

    It uses only the roles that the conversation has anyway.
    """
    written: list[Message] = []
    for at, message in enumerate(messages):
        if message["role"] != "tool":
            calls = [
                _tagged("tool_call", _json(x["function"])) for x in message.get("tool_calls", ())
            ]
            text = "\n".join(filter(None, [message["content"], *calls]))
            written.append(
                {k: x for k, x in message.items() if k != "tool_calls"} | {"content": text}
            )
        elif at and messages[at - 1]["role"] == "tool":  # some templates insist on alternation
            written[-1]["content"] += "\n" + _tagged("tool_response", message["content"])
        else:
            written.append(
                {"role": "user", "content": _tagged("tool_response", message["content"])}
            )
    if tools:
        instructions = INSTRUCTIONS.format(tools="\n".join(map(_json, tools)))
        texts = [written[0]["content"], instructions]
        written[0]["content"] = "\n\n".join(
            texts if written[0]["role"] == "system" else texts[::-1]
        )
    return written


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
