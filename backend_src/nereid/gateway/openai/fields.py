"""The fields that the routes share, as Triton's options. The server checks their ranges."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

from nereid.gateway.api_error import ApiError
from nereid.gateway.bodies import StrictBody
from nereid.gateway.openai.guides import guide_options
from nereid.gateway.vocabulary import Vocabulary
from nereid.options import MAX_SEQUENCES, MAX_TOP_LOG_PROBS
from nereid_client import ModelCard

SequenceCount = Annotated[int, Meta(ge=1, le=MAX_SEQUENCES)]
TopLogProbsCount = Annotated[int, Meta(ge=0, le=MAX_TOP_LOG_PROBS)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
# The server enforces each list's real limit. This bound saves sending it a million items first.
BOUNDED_LIST = Meta(max_length=4096)
# SGLang's fields, which its router and vLLM's add to every request that they pass on.
ROUTER_DEFAULTS = {"no_stop_trim": (False,), "return_hidden_states": (False,)}

# The fields that Triton takes under the same names.
SAME_NAMES = (
    *("temperature", "top_p", "min_p", "typical_p", "min_tokens", "ignore_eos", "stop_token_ids"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "bad_words"),
    "skip_special_tokens",
)


class BaseRequest(StrictBody, kw_only=True):
    """The fields that completion, chat and embedding requests all have."""

    model: str = ""
    priority: int | None = None
    deadline_ms: int | None = None
    cache_salt: str | None = None
    truncate_prompt_tokens: int | None = None
    user: str = ""  # for OpenAI's own records

    def shared_options(self, room: int) -> dict[str, Any]:
        """These fields as Triton's options. `truncate_prompt_tokens=-1` keeps `room` tokens."""
        truncate = self.truncate_prompt_tokens
        return {
            "priority": self.priority,
            "deadline_ms": self.deadline_ms,
            "cache_salt": self.cache_salt,
            "truncate": max(room, 1) if truncate == -1 else truncate,
        }


class StreamOptions(StrictBody):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # padding, which no client reads


class ReplyRequest(BaseRequest, kw_only=True):
    """The sampling and stopping fields that the completion, chat and agent APIs all take."""

    stream: bool = False
    max_tokens: int | None = None
    seed: Annotated[int, Meta(ge=-(2**63))] | None = None
    stop: str | Annotated[list[str], BOUNDED_LIST] | None = None
    logit_bias: Annotated[dict[str, Bias], BOUNDED_LIST] = msgspec.field(default_factory=dict)
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None

    top_k: int | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None  # llama.cpp's name for it
    cache_prompt: bool | None = None  # llama.cpp's too. The cache changes no reply here.
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    stop_token_ids: Annotated[list[int], BOUNDED_LIST] | None = None
    bad_words: Annotated[list[str], BOUNDED_LIST] | None = None
    skip_special_tokens: bool | None = None

    @property
    def stop_words(self) -> list[str] | None:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def reply_options(self, card: ModelCard) -> dict[str, Any]:
        """These fields as Triton's options."""
        options = {name: getattr(self, name) for name in SAME_NAMES}
        if self.repeat_penalty is not None:
            if self.repetition_penalty not in (None, self.repeat_penalty):
                raise ApiError("repeat_penalty: it disagrees with repetition_penalty")
            options["repetition_penalty"] = self.repeat_penalty
        # A large max_tokens often means "no limit", and must not crowd the prompt out.
        reserved = min(self.max_tokens or 1, card.context_length // 2)
        options |= self.shared_options(card.context_length - reserved) | self._biases()
        return options | {
            "max_tokens": self.max_tokens,
            "stop_words": self.stop_words,
            "do_sample": self.temperature is None or None,
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "seed": self.seed and self.seed + 2**64 * (self.seed < 0),
        }

    def _biases(self) -> dict[str, Any]:
        if not all(key.isascii() and key.isdigit() and len(key) < 10 for key in self.logit_bias):
            raise ApiError("logit_bias: each key is a token's id")
        ids, weights = list(map(int, self.logit_bias)), list(self.logit_bias.values())
        return {"logit_bias_ids": ids or None, "logit_bias_weights": weights or None}


class SamplingRequest(ReplyRequest, kw_only=True):
    """The further fields that completion and chat requests share."""

    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    n: SequenceCount = 1
    best_of: SequenceCount | None = None
    use_beam_search: bool = False
    length_penalty: float | None = None
    early_stopping: bool | None = None
    include_stop_str_in_output: bool = False
    return_tokens_as_token_ids: bool = False
    return_token_ids: bool = False
    prompt_logprobs: TopLogProbsCount | None = None
    add_special_tokens: bool | None = None

    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None

    @property
    def discards_samples(self) -> bool:
        return not self.use_beam_search and (self.best_of or 0) > self.n

    def label(self, vocabulary: Vocabulary, token: int) -> str:
        return f"token_id:{token}" if self.return_tokens_as_token_ids else vocabulary.label(token)

    def options(self, card: ModelCard, top_count: int | None) -> dict[str, Any]:
        """The request as Triton's options. `top_count` is None for no log probabilities."""
        scores_prompt = self.prompt_logprobs is not None
        if scores_prompt and self.stream:
            raise ApiError("prompt_logprobs: they cannot be streamed")
        options = self.reply_options(card) | self._search() | self._guide()
        return options | {
            "length_penalty": self.length_penalty,
            "early_stopping": self.early_stopping,
            "add_special_tokens": self.add_special_tokens,
            "return_log_probs": top_count is not None or self.discards_samples or None,
            "return_prompt_log_probs": scores_prompt or None,
            "num_top_log_probs": max(top_count or 0, self.prompt_logprobs or 0) or None,
        }

    def _search(self) -> dict[str, Any]:
        width = self.best_of or self.n
        if width < self.n:
            raise ApiError(f"best_of: {width} is below n, {self.n}")
        if self.use_beam_search:
            return {
                "beam_width": width,
                "num_return_sequences": self.n,
                "temperature": 0,
                "do_sample": None,
            }
        if self.discards_samples and self.stream:
            raise ApiError("best_of: the best is known only at the end, so it cannot be streamed")
        return {"num_return_sequences": width}

    def _guide(self) -> dict[str, Any]:
        older = {
            kind: getattr(self, f"guided_{kind}") for kind in ("json", "regex", "choice", "grammar")
        }
        return guide_options(self.response_format, self.structured_outputs, older)


def prompts_in(field: str, given: str | list[Any], most: int) -> list[Any]:
    """The prompts in a field that holds a text, token ids, or a list of either."""
    prompts = [given] if isinstance(given, str) or (given and type(given[0]) is int) else given
    if not 1 <= len(prompts) <= most:
        raise ApiError(f"{field}: expected 1 to {most} of them, not {len(prompts)}")
    try:
        checked = msgspec.convert(prompts, list[str | list[int]])
    except msgspec.ValidationError:
        raise ApiError(f"{field}: expected a text, token ids, or a list of either") from None
    if not all(checked):
        raise ApiError(f"{field}: it is empty, and needs at least 1 token")
    return checked
