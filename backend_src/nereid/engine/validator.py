"""Makes a Request of a prompt and its options, if they are within the model's limits."""

import itertools
import re
import secrets
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from nereid.engine.biases import make_biases
from nereid.engine.defaults import Defaults
from nereid.engine.images.prompt import PromptImages
from nereid.engine.lora.catalog import LoraCatalog
from nereid.engine.request import AttentionWindow, Request
from nereid.errors import InvalidRequest
from nereid.options import MAX_SCHEMA_DEPTH, EmbeddingOptions, Options
from nereid.text.image_layouts import TEXT_ONLY
from nereid.text.images import ImageFile
from nereid.text.tokenizer import Tokenizer

MTP_NEEDS = "a checkpoint with such a layer, served with --speculation mtp or auto"


@dataclass(frozen=True)
class RequestValidator:
    vocab_size: int
    context_length: int
    pool_tokens: int
    eos_ids: frozenset[int]
    defaults: Defaults
    speculations: list[str]  # the values of `speculation` that a request may give
    tokenizer: Tokenizer | None
    loras: LoraCatalog
    lacking: tuple[str, ...] = ()  # options that the device can serve only at their defaults
    window: AttentionWindow | None = None
    two_way_images: bool = False

    def apply(
        self, prompt: list[int], given: Options, images: tuple[ImageFile, ...] = ()
    ) -> Request:
        room = self._room_after(prompt, given)
        options = self.defaults.complete(given)
        self._check(given, options)
        eos_ids = self.eos_ids if options.end_id is None else frozenset([options.end_id])
        width = options.beam_width or 1
        takes_draft = width == 1 and given.speculation != "off"
        return Request(
            prompt=prompt,
            options=options,
            seed=secrets.randbits(64) if options.seed is None else options.seed,
            max_tokens=min(room, options.max_tokens or self.context_length),
            min_tokens=options.min_tokens or 0,
            eos_ids=frozenset(
                token
                for token in eos_ids
                if 0 <= token < self.vocab_size and not options.ignore_eos
            ),
            stop_ids=frozenset(options.stop_token_ids),
            stop_words=[word for word in options.stop_words or () if word],
            biases=make_biases(options, self.tokenizer, self.vocab_size),
            beam_width=width,
            # Beams already fill the rows that a draft would use, and rarely outlive a few steps.
            speculation="off" if width > 1 else options.speculation or "off",
            supplied_draft=list(options.draft_input_ids) if takes_draft else [],
            draft_logits=self._draft_logits(options),
            window=self.window,
            received=time.monotonic(),
            images=self._place(prompt, images) if images else None,
            lora=self.loras.find(given.lora_name) if given.lora_name else None,
        )

    def apply_to_embedding(self, prompt: list[int], how: EmbeddingOptions) -> Request:
        if "return_prompt_log_probs" in self.lacking:
            raise InvalidRequest("this server's device gives no hidden states to embed with")
        self._check_prompt(prompt, replies=0)
        options = Options(
            beam_width=1,
            speculation="off",
            stop_words=(),
            priority=how.priority,
            deadline_ms=how.deadline_ms,
            cache_salt=how.cache_salt,
            lora_name=how.lora_name,
        )
        return replace(self.apply(prompt[:1], options), prompt=prompt, window=None, embedding=how)

    def _place(self, prompt: list[int], images: tuple[ImageFile, ...]) -> PromptImages:
        if not (self.tokenizer and (layout := self.tokenizer.data.images)):
            raise InvalidRequest(TEXT_ONLY)
        if self.window:
            raise InvalidRequest("images: they cannot be used with --attention-window")
        return PromptImages(prompt, images, layout, self.two_way_images)

    def _room_after(self, prompt: list[int], options: Options) -> int:
        if not self.window:
            return self._check_prompt(prompt, replies=1) - len(prompt)
        if options.return_prompt_log_probs and len(prompt) > self.window.size:
            raise InvalidRequest(
                f"return_prompt_log_probs: the prompt's {len(prompt)} tokens are over the "
                f"attention window, {self.window.size}"
            )
        self._check_prompt(prompt, replies=None)
        return sys.maxsize

    def _check_prompt(self, prompt: list[int], replies: int | None) -> int:
        """Gives the length limit. Unless `replies` is None, that many tokens more must also fit."""
        if not prompt:
            raise InvalidRequest("the prompt is empty: it needs at least 1 token")
        limit, what = min((self.context_length, "context"), (self.pool_tokens, "KV pool"))
        if replies is not None and len(prompt) + replies > limit:
            raise InvalidRequest(
                f"the prompt has {len(prompt)} tokens, and the {what} holds {limit}"
                f"{' with the reply' * replies}; shorten it or set truncate"
            )
        self._check_ids("input_ids", (min(prompt), max(prompt)))
        return limit

    def _check(self, given: Options, options: Options) -> None:
        if options.end_id is not None and options.end_id >= self.vocab_size:
            raise InvalidRequest(f"end_id: {options.end_id} is not below {self.vocab_size}")
        for name in ("stop_token_ids", "logit_bias_ids", "draft_input_ids"):
            self._check_ids(name, getattr(options, name))
        if given.max_tokens and (given.min_tokens or 0) > given.max_tokens:
            raise InvalidRequest(
                f"min_tokens: {given.min_tokens} is over max_tokens, {given.max_tokens}"
            )
        if 1 < (width := options.beam_width or 1) < options.num_return_sequences:
            raise InvalidRequest(
                f"num_return_sequences: {options.num_return_sequences} is over beam_width, {width}"
            )
        for name in self.lacking:
            if (value := getattr(options, name)) and (value != 1 or value is True):
                raise InvalidRequest(f"{name}: this server's device does not support it")
        if options.speculation not in self.speculations:
            is_mtp = options.speculation == "mtp"
            raise InvalidRequest(
                f"speculation: this server has {', '.join(self.speculations)}; "
                f"{options.speculation} needs {MTP_NEEDS if is_mtp else 'its --draft-model'}"
            )
        kind, guide = options.guided_decoding_guide_type, options.guided_decoding_guide
        if bool(guide) != (kind not in ("", "json")):
            raise InvalidRequest(
                f"guided_decoding_guide: guided_decoding_guide_type {kind!r} "
                + ("takes none" if guide else "needs one")
            )
        if kind == "json_schema" and (depth := _json_depth(guide)) > MAX_SCHEMA_DEPTH:
            raise InvalidRequest(
                f"guided_decoding_guide: {depth} levels of nesting are over the limit of "
                f"{MAX_SCHEMA_DEPTH}"
            )
        for name in ("stop_words", "bad_words", "embedding_bias_words"):
            if not self.tokenizer and any(getattr(options, name) or ()):
                raise InvalidRequest(f"{name}: the model has no tokenizer")

    def _check_ids(self, name: str, ids: Iterable[int]) -> None:
        for token in ids:
            if not 0 <= token < self.vocab_size:
                raise InvalidRequest(f"{name}: {token} is not in 0 to {self.vocab_size - 1}")

    def _draft_logits(self, options: Options) -> NDArray[np.float32] | None:
        if not options.draft_logits:
            return None
        ids = options.draft_input_ids
        if len(options.draft_logits) != 4 * len(ids) * self.vocab_size:
            raise InvalidRequest(
                f"draft_logits: expected a row of {self.vocab_size} for each of the {len(ids)} "
                f"draft_input_ids, not {len(options.draft_logits) // 4} values"
            )
        logits = np.frombuffer(options.draft_logits, np.float32).reshape(len(ids), -1)
        if not np.isfinite([logits.max(1), logits[range(len(ids)), ids]]).all():
            raise InvalidRequest("draft_logits: a value is NaN or +inf, or a draft token's is -inf")
        return logits


def _json_depth(text: str) -> int:
    """How deeply JSON is nested, found without parsing it, because a parser would recurse."""
    # The pattern accepts an unclosed string, which keeps the search linear.
    marks = re.findall(r'"(?:[^"\\]|\\.)*+"?|([][{}])', text)
    return max(itertools.accumulate(1 if x in "[{" else -1 for x in marks if x), default=0)
