"""Renders messages with a model's chat template."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import msgspec

from nereid.errors import InvalidRequest
from nereid.options import PromptOptions
from nereid.text.thoughts import HARMONY, MUSE, THINK, marks_in

Message = dict[str, Any]

# The renderer's own arguments. A request must not be able to bring a template, which is a program.
RESERVED = {"messages", "conversations", "chat_template", "return_assistant_tokens_mask"}
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def render(
    template: str | None, variables: dict[str, Any], messages: list[Message], options: PromptOptions
) -> str:
    if template is None:
        raise InvalidRequest("messages: the model has no chat template; send plain text")
    if not messages:
        raise InvalidRequest("messages: expected at least 1 message")
    given, thinking = template_arguments(options), options.thinking
    opens_reply = given.setdefault("add_generation_prompt", not given.get("continue_final_message"))
    if (effort := given.get("reasoning_effort")) in EFFORTS:
        given["reasoning_effort"] = level = _nearest_effort(template, effort)
        given.setdefault("reasoning_strength", level)
        if effort == "none" and thinking is None:
            thinking = False
    if thinking is not None:
        given |= {"enable_thinking": thinking, "thinking": thinking}
    text = _with_all_instructions(template, messages, variables | given)
    return text if thinking is None or not opens_reply else _with_thinking(text, template, thinking)


def run_template(template: str, messages: list[Message], variables: dict[str, Any]) -> str:
    # Imported here because it takes a second, and only some processes render.
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        (text,), _ = render_jinja_template(
            conversations=[messages], chat_template=template, **variables
        )
    except Exception as cause:  # a template is a program, and may raise anything
        raise InvalidRequest(f"messages: the chat template refused them: {cause}") from cause
    return str(text)


@cache
def reads_only_parts(template: str | None) -> bool:
    """Whether a template drops content that is a plain string, as many vision templates do."""

    def shows(content: Any) -> bool:
        question = [{"role": "user", "content": content}]
        with suppress(InvalidRequest):
            return "probe_text" in run_template(template or "", question, {"bos_token": ""})
        return False

    return not shows("probe_text") and shows([{"type": "text", "text": "probe_text"}])


def template_arguments(options: PromptOptions) -> dict[str, Any]:
    try:
        given = msgspec.json.decode(options.chat_template_kwargs or "{}", type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as cause:
        raise InvalidRequest(f"chat_template_kwargs: {cause}") from None
    for name in sorted(RESERVED & set(given)):
        raise InvalidRequest(f"chat_template_kwargs: {name} cannot be set")
    return given


def _with_all_instructions(
    template: str, messages: list[Message], variables: dict[str, Any]
) -> str:
    """Renders, moving system messages only if the template refuses them or leaves one out."""
    refusal, incomplete = None, None
    for arranged in _arrangements(messages):
        try:
            text = run_template(template, arranged, variables)
        except InvalidRequest as error:
            refusal = refusal or error
            continue
        if _holds_in_order(text, [x["content"] for x in arranged[1:] if _is_instruction(x)]):
            return text
        incomplete = incomplete or text
    if refusal and incomplete is None:
        raise refusal
    return incomplete or ""


def _arrangements(messages: list[Message]) -> Iterator[list[Message]]:
    """The messages as given, then with one leading system message, then with it in the user's."""
    yield messages
    instructions = "\n\n".join(x["content"] for x in messages if _is_instruction(x))
    others = [x for x in messages if not _is_instruction(x)]
    if any(map(_is_instruction, messages[1:])):
        yield [{"role": "system", "content": instructions}, *others]
    if instructions and others and others[0]["role"] == "user":
        content, opening = others[0]["content"], f"{instructions}\n\n"
        is_text = isinstance(content, str)
        joined = opening + content if is_text else [{"type": "text", "text": opening}, *content]
        yield [others[0] | {"content": joined}, *others[1:]]


def _is_instruction(message: Message) -> bool:
    return message["role"] in ("system", "developer") and isinstance(message.get("content"), str)


def _holds_in_order(text: str, pieces: list[str]) -> bool:
    at = 0
    return all((at := text.find(piece.strip(), at)) >= 0 for piece in pieces)


@cache
def _nearest_effort(template: str, effort: str) -> str:
    """The closest level that the template takes, and the higher of two as close."""
    wanted, question = EFFORTS.index(effort), [{"role": "user", "content": "?"}]
    # A template that merely prints the level would take "none", which its model never saw.
    knows_none = "'none'" in template or '"none"' in template
    levels = list(EFFORTS[1:] if effort != "none" else EFFORTS if knows_none else EFFORTS[2:])
    for level in sorted(levels, key=lambda x: (abs(EFFORTS.index(x) - wanted), -EFFORTS.index(x))):
        with suppress(InvalidRequest):
            run_template(template, question, {"reasoning_effort": level, "bos_token": ""})
            return level
    return effort


def _with_thinking(text: str, template: str, thinking: bool) -> str:
    """Opens or closes the thinking block at the end of a rendered prompt.

    Some templates ignore the variable, and the rest leave it to the model to open the block.
    """
    marks, ending, (opening, closing) = marks_in(template), text.rstrip(), THINK
    if marks in (HARMONY, MUSE):  # these models think unless they already have
        return text if thinking else text + "".join(marks)
    if marks != THINK:
        if thinking and not marks and "thinking" not in template:
            raise InvalidRequest("thinking: the model's chat template has no thinking block")
        return text
    if thinking:
        return text if ending.endswith(opening) else f"{text}{opening}\n"
    if ending.endswith(closing):
        return text
    return f"{ending if ending.endswith(opening) else text + opening}\n\n{closing}\n\n"
