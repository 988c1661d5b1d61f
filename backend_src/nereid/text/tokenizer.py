"""A model's tokenizer and chat template, in a form that can be sent to another process."""

import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import tokenizers
from msgspec import Struct, field

from nereid.errors import InvalidRequest
from nereid.options import PromptOptions
from nereid.text.image_layouts import (
    TEXT_ONLY,
    ImageLayout,
    image_parts,
    with_content_for,
    with_image_parts,
)
from nereid.text.images import ImageFile
from nereid.text.template import Message, render, template_arguments
from nereid.text.thoughts import ENDING_TOKENS, ThoughtState, marks_in

TOOL_USE = "tool_use"  # as in transformers, the template of this name renders requests with tools

# Byte-level vocabularies write a printable byte as itself, and the rest, in order, from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class TokenizerData(Struct):
    definition: str
    chat_template: str | None
    special_tokens: dict[str, Any]
    context_length: int = sys.maxsize
    named_templates: dict[str, str] = field(default_factory=dict)
    images: ImageLayout | None = None  # set if the model reads them


class Tokenizer:
    def __init__(self, data: TokenizerData) -> None:
        self.data = data
        self._backend = tokenizers.Tokenizer.from_str(data.definition)
        self._backend.no_truncation()
        self._backend.no_padding()
        self._bytes: dict[int, bytes] = {}
        self.thought_marks = marks_in(
            (data.chat_template or "") + data.named_templates.get(TOOL_USE, "")
        )

    def encode(
        self,
        prompt: str | list[Message],
        options: PromptOptions | None = None,
        images: Sequence[ImageFile] = (),
    ) -> list[int]:
        """Text is taken as it is. Messages go through the chat template, which adds any BOS."""
        options, layout = options or PromptOptions(), self.data.images
        if not layout and (images or (isinstance(prompt, list) and image_parts(prompt))):
            raise InvalidRequest(TEXT_ONLY)
        if isinstance(prompt, str):
            _refuse_template_options(options)
            text = prompt
        else:
            template = self._template_for(options)
            messages = with_content_for(with_image_parts(prompt, len(images)), template)
            text = render(template, self.data.special_tokens, messages, options)
        if layout and images:
            text = layout.expand(text, images)
        if options.truncate is None:
            self._refuse_if_far_too_long(text)
        adds_special = options.add_special_tokens
        whole = self._ids(text, isinstance(prompt, str) if adds_special is None else adds_special)
        ids = self._truncated(whole, options.truncate)
        if layout and images and ids.count(layout.token_id) != whole.count(layout.token_id):
            raise InvalidRequest("truncate: it would cut into an image; send fewer images instead")
        return ids

    def take_ids(self, ids: list[int], options: PromptOptions) -> list[int]:
        """Checks and truncates a prompt that is already token ids. No BOS is added."""
        _refuse_template_options(options)
        return self._truncated(ids, options.truncate)

    def spellings(self, word: str) -> list[list[int]]:
        """The word's tokens as it is given and, unless it starts with a space, after one."""
        texts = [word] if word[:1].isspace() or not word else [word, " " + word]
        found = {tuple(self.fragment(text)) for text in texts}
        return [list(ids) for ids in sorted(found) if ids]

    def warm_up(self) -> None:
        """Loads the template engine now, so that the first chat request does not wait for it."""
        with suppress(InvalidRequest):
            self.encode([{"role": "user", "content": ""}])

    def decode(self, ids: list[int]) -> str:
        """The text of a whole sequence, without special tokens."""
        return str(self._backend.decode(ids))

    def token_bytes(self, token: int) -> bytes:
        """What the token adds to a text: nothing if it is special, maybe part of a character."""
        if token not in self._bytes:
            self._bytes[token] = self._find_bytes(token)
        return self._bytes[token]

    def size(self) -> int:
        """One more than the highest id, which need not be the model's `vocab_size`."""
        return int(max(self._backend.get_vocab().values())) + 1

    def token_name(self, token: int) -> bytes:
        """How a special token is written. Empty for an id that only the model has."""
        return str(self._backend.id_to_token(token) or "").encode()

    def token_named(self, name: str) -> int | None:
        token: int | None = self._backend.token_to_id(name)
        return token

    def written(self, token: int) -> bytes:
        """The token's bytes, or its name if it is special."""
        return self.token_bytes(token) or self.token_name(token)

    def thought_state(self, prompt: list[int]) -> ThoughtState:
        if self.thought_marks is None:
            return "closed"
        ending = b"".join(map(self.written, prompt[-ENDING_TOKENS:]))
        return self.thought_marks.state_after(ending.decode(errors="replace"))

    def vocabulary(self) -> list[tuple[bytes, bool]]:
        """By id: each token's bytes, or its name, and whether it is special."""
        found = map(self._find_bytes, range(self.size()))
        return [(data or self.token_name(token), not data) for token, data in enumerate(found)]

    def _template_for(self, options: PromptOptions) -> str | None:
        named = self.data.named_templates
        if TOOL_USE in named and template_arguments(options).get("tools") is not None:
            return named[TOOL_USE]
        if named and self.data.chat_template is None:
            raise InvalidRequest(
                f"messages: none of the model's chat templates ({', '.join(named)}) is named "
                "default; choose one with --chat-template"
            )
        return self.data.chat_template

    def _truncated(self, ids: list[int], truncate: int | None) -> list[int]:
        if truncate is None or len(ids) <= truncate:
            return ids
        # If the tokenizer starts every text with a BOS, the model answers badly without it.
        kept = int(truncate > 1 and self._backend.encode("").ids[:1] == ids[:1])
        return ids[:kept] + ids[kept - truncate :]

    def _ids(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # Unlike the library's `encode`, this releases the GIL.
        (encoding,) = self._backend.encode_batch_fast([text], False, add_special_tokens)
        return list(encoding.ids)

    def _refuse_if_far_too_long(self, text: str) -> None:
        """Refuses a huge prompt from its beginning alone, since a megabyte takes a second."""
        limit, size = self.data.context_length, 10 * self.data.context_length
        if len(text) > 2 * size and len(self._ids(text[:size])) > 1.25 * limit:
            raise InvalidRequest(
                f"the prompt has far more tokens than the {limit} that the context holds; "
                "shorten it or set truncate"
            )

    def fragment(self, text: str) -> list[int]:
        """The tokens of a text that stands in the middle of another."""
        # Also encoded after a line break, as SentencePiece puts a space at the start of a text.
        lead, alone, whole = (
            self._backend.encode(each, add_special_tokens=False).ids
            for each in ("\n", text, "\n" + text)
        )
        is_exact = b"".join(map(self.written, alone)) == text.encode()
        return list(alone if is_exact or whole[: len(lead)] != lead else whole[len(lead) :])

    def _find_bytes(self, token: int) -> bytes:
        alone = self.decode([token])
        if "\ufffd" not in alone:
            # SentencePiece drops the space of a text's first token, so read a second copy.
            return self.decode([token, token])[len(alone) :].encode()
        piece = self._backend.id_to_token(token)
        if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        if all(letter in _BYTE_OF for letter in piece):
            return bytes(_BYTE_OF[letter] for letter in piece)
        return alone.encode()


def _refuse_template_options(options: PromptOptions) -> None:
    if options.chat_template_kwargs or options.thinking is not None:
        raise InvalidRequest("chat_template_kwargs and thinking need messages, not text")
