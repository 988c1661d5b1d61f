"""`--chat-template`: a template in place of the checkpoint's own."""

import jinja2
from msgspec import structs

from nereid.errors import InvalidRequest, StartupError
from nereid.settings import user_path
from nereid.text.template import run_template
from nereid.text.tokenizer import TokenizerData


def with_chat_template(data: TokenizerData, name: str) -> TokenizerData:
    """Uses the checkpoint's template of that name or, if it has none, the file at that path."""
    own = {"default": data.chat_template} | data.named_templates
    template = own.get(name) or _read(name, [x for x in own if own[x]])
    return structs.replace(data, chat_template=template, named_templates={})


def _read(name: str, own_names: list[str]) -> str:
    try:
        template = user_path(name).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as cause:
        reason = cause.strerror if isinstance(cause, OSError) else "it is not UTF-8"
        raise StartupError(
            f"chat_template: cannot read {name}: {reason}. "
            f"The model's own templates: {', '.join(own_names) or 'none'}"
        ) from None
    if not template.strip():
        raise StartupError(f"chat_template: {name} is empty")
    try:
        run_template(template, [{"role": "user", "content": "?"}], {})
    except InvalidRequest as refusal:
        # A sound template may refuse this one message, so only a syntax error counts.
        if isinstance(fault := refusal.__cause__, jinja2.TemplateSyntaxError):
            raise StartupError(f"chat_template: {name}, line {fault.lineno}: {fault}") from None
    return template
