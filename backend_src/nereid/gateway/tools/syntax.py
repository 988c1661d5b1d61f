"""How each family writes its calls, by the names of forms in a model's `ChatFormat`."""

from typing import NamedTuple

from nereid.gateway.tools.arguments import (
    ArgumentSyntax,
    GemmaArguments,
    JsonArguments,
    PythonArguments,
    TaggedArguments,
)
from nereid_client.parsing import json_calls, literal_calls
from nereid_client.parsing.tagged_calls import TAGS, Tags


class CallSyntax(NamedTuple):
    """A turn's calls are `opener lead call (between call)* closer`.

    A call is one of `heads`, with the tool's name for NAME, then its arguments, and `tail`.
    """

    opener: str
    heads: tuple[str, ...]
    tail: str = ""
    between: str | None = None  # None if a turn has one call at most
    lead: str = ""
    closer: str = ""
    arguments: ArgumentSyntax = JsonArguments()
    answer_header: str = ""  # what stands before a reply's text

    def head_of(self, name: str, variant: int = 0) -> str:
        return self.heads[variant].replace("NAME", name)


def _tagged(tags: Tags, between: str) -> CallSyntax:
    head, tail = f"{tags.before_name}NAME{tags.after_name}", tags.after_arguments + tags.closer
    arguments = TaggedArguments(tags)
    return CallSyntax(tags.opener, (head,), tail, between + tags.opener, arguments=arguments)


def _deepseek(head: str, tail: str, between: str) -> CallSyntax:
    return CallSyntax(
        json_calls.DEEPSEEK_CALLS,
        (json_calls.DEEPSEEK_CALL + head.replace("|", json_calls.DEEPSEEK_SEPARATOR),),
        tail + json_calls.DEEPSEEK_CALL_END,
        between,
        closer=json_calls.DEEPSEEK_CALLS_END,
    )


_JSON_HEAD = '{"name": "NAME", "arguments": '
_PYTHON = CallSyntax(
    *(literal_calls.PYTHON_OPENER, ("NAME(",), ")", ", "),
    *("[", "]" + literal_calls.PYTHON_CLOSER, PythonArguments()),
)
_ATEM = _tagged(TAGS["atem"], "")
SYNTAXES = {
    "hermes": CallSyntax("<tool_call>", ("\n" + _JSON_HEAD,), "}\n</tool_call>", "\n<tool_call>"),
    "llama": CallSyntax("", ('{"name": "NAME", "parameters": ',), "}"),
    "mistral": CallSyntax("[TOOL_CALLS]", ("NAME[ARGS]",), "", "[TOOL_CALLS]"),
    "mistral_list": CallSyntax("[TOOL_CALLS]", (_JSON_HEAD,), "}", ", ", "[", "]"),
    "deepseek_v3": _deepseek("function|NAME\n```json\n", "\n```", "\n"),
    "deepseek_v3_1": _deepseek("NAME|", "", ""),
    "qwen_xml": _tagged(TAGS["qwen_xml"], "\n"),
    "glm": _tagged(TAGS["glm"], "\n"),
    "glm_compact": _tagged(TAGS["glm_compact"], ""),
    "gemma": CallSyntax(
        *(literal_calls.GEMMA_OPENER, ("call:NAME",), literal_calls.GEMMA_CLOSER),
        between=literal_calls.GEMMA_OPENER,
        arguments=GemmaArguments(),
    ),
    "python": _PYTHON,
    "python_unescaped": _PYTHON,
    # The model writes the first head, and its template the second.
    "harmony": CallSyntax(
        "",
        (
            "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
            " to=functions.NAME<|channel|>commentary json<|message|>",
        ),
        answer_header="<|channel|>final<|message|>",
    ),
    "atem": _ATEM._replace(
        opener="",
        heads=(f" to=NAME<|message|>{_ATEM.opener}{_ATEM.heads[0]}",),
        between="<|eom|><|start|>assistant",
        answer_header=" to=user<|message|>",
    ),
}
