"""Renders messages with a model's chat template."""

from typing import Any

import msgspec

from nereid.errors import InvalidRequest
from nereid.options import PromptOptions

Message = dict[str, Any]

THINK, END_THINK = "<think>", "</think>"
# The renderer's own arguments. A request must not be able to bring a template, which is a program.
RESERVED = {"messages", "conversations", "chat_template", "return_assistant_tokens_mask"}


def render(
    template: str | None, variables: dict[str, Any], messages: list[Message], options: PromptOptions
) -> str:
    if template is None:
        raise InvalidRequest("messages: the model has no chat template; send plain text")
    if not messages:
        raise InvalidRequest("messages: expected at least 1 message")
    given = template_arguments(options)
    opens_reply = given.setdefault("add_generation_prompt", not given.get("continue_final_message"))
    if options.thinking is not None:
        given |= {"enable_thinking": options.thinking, "thinking": options.thinking}
    # Imported here because it takes a second, and only some processes render.
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        (text,), _ = render_jinja_template(
            conversations=[messages], chat_template=template, **variables | given
        )
    except Exception as cause:  # a template is a program, and may raise anything
        raise InvalidRequest(f"messages: the chat template refused them: {cause}") from cause
    if options.thinking is None or not opens_reply:
        return str(text)
    return _with_thinking(text, template, options.thinking)


def template_arguments(options: PromptOptions) -> dict[str, Any]:
    try:
        given = msgspec.json.decode(options.chat_template_kwargs or "{}", type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as cause:
        raise InvalidRequest(f"chat_template_kwargs: {cause}") from None
    for name in sorted(RESERVED & set(given)):
        raise InvalidRequest(f"chat_template_kwargs: {name} cannot be set")
    return given


def _with_thinking(text: str, template: str, thinking: bool) -> str:
    """Opens or closes the thinking block at the end of a rendered prompt.

    Some templates ignore the variable, and the rest leave it to the model to open the block.
    """
    ending = text.rstrip()
    if END_THINK not in template and THINK not in template:
        if thinking and "thinking" not in template:
            raise InvalidRequest("thinking: the model's chat template has no thinking block")
        return text
    if thinking:
        return text if ending.endswith(THINK) else f"{text}{THINK}\n"
    if ending.endswith(END_THINK):
        return text
    return f"{ending if ending.endswith(THINK) else text + THINK}\n\n{END_THINK}\n\n"
