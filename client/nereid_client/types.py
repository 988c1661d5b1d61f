"""What a request takes and gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from nereid_client.images import Image

Message = Mapping[str, Any]
Turn = str | Sequence[Message]
Prompt = Turn | Sequence[int]


class Options(TypedDict, total=False):
    """A request's options. None is unset.

    Each but `timeout` and `request_id` is the server's input tensor of the same name.
    """

    max_tokens: int | None
    min_tokens: int | None
    stop_words: Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    end_id: int | None
    ignore_eos: bool | None

    do_sample: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    typical_p: float | None
    epsilon_cutoff: float | None
    eta_cutoff: float | None
    seed: int | None

    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    bad_words: Sequence[str] | None
    embedding_bias_words: Sequence[str] | None
    embedding_bias_weights: Sequence[float] | None
    logit_bias_ids: Sequence[int] | None
    logit_bias_weights: Sequence[float] | None
    guided_decoding_guide_type: str | None
    guided_decoding_guide: str | Mapping[str, Any] | None
    guide_after_thought: bool | None
    thinking_budget: int | None

    num_return_sequences: int | None
    beam_width: int | None
    length_penalty: float | None
    early_stopping: bool | None

    speculation: str | None
    draft_length: int | None
    draft_input_ids: Sequence[int] | None
    draft_logits: Sequence[Sequence[float]] | None

    return_log_probs: bool | None
    num_top_log_probs: int | None
    return_prompt_log_probs: bool | None
    return_details: bool | None
    return_num_input_tokens: bool | None  # on unless set
    return_weights_version: bool | None  # on unless set
    exclude_input_in_output: bool | None
    skip_special_tokens: bool | None

    priority: int | None
    deadline_ms: int | None
    cache_salt: str | None
    traceparent: str | None
    lora_name: str | None

    images: Sequence[Image] | None  # each a file's bytes or path, a data URL or a Pillow image
    truncate: int | None
    chat_template_kwargs: str | Mapping[str, Any] | None
    thinking: bool | None
    add_special_tokens: bool | None
    timeout: float | None  # seconds
    request_id: str | None  # names the request in the server's logs and traces


class EmbeddingOptions(TypedDict, total=False):
    """The options of `embed`, which are inputs of the `embedding` model. None is unset."""

    pooling: str | None
    normalize: bool | None
    priority: int | None
    deadline_ms: int | None
    cache_salt: str | None
    traceparent: str | None
    lora_name: str | None
    truncate: int | None
    add_special_tokens: bool | None
    chat_template_kwargs: str | Mapping[str, Any] | None
    thinking: bool | None
    timeout: float | None  # seconds
    request_id: str | None  # names the request in the server's logs and traces


@dataclass(frozen=True)
class ChatFormat:
    """How a model writes calls and thoughts, and what of a conversation its template renders."""

    call_form: str = "hermes"
    thought_marks: tuple[str, str] | None = None  # the opening and the closing
    shows_tools: bool = False
    shows_calls: bool = False
    shows_parallel_calls: bool = True  # several in one message
    reasoning_key: str | None = None  # under which it reads a message's thought, if it does
    takes_arguments_as_text: bool = False


@dataclass(frozen=True)
class ModelCard:
    """The model that a server serves, and its limits."""

    name: str
    revision: str | None
    context_length: int
    chat_template: str | None
    vocabulary_digest: str  # changes if `vocabulary` would
    max_requests: int  # running and waiting
    has_engine: bool  # false while the engine is dead, stalled or draining
    max_sequences: int = 64  # that run at once
    max_reply_log_probs: int = 1 << 22
    chat_format: ChatFormat = ChatFormat()
    tool_use_format: ChatFormat | None = None  # of a template that is only for requests with tools
    has_thought_options: bool = False  # false if the model repository is older than they are
    # The limits for one request. Both are 0 if the model reads only text.
    max_images: int = 0
    max_image_bytes: int = 0
    loras: tuple[str, ...] = ()  # the adapters that `lora_name` may choose
    aliases: tuple[str, ...] = ()  # other names that requests may give the model

    def format_for(self, has_tools: bool) -> ChatFormat:
        return self.tool_use_format if has_tools and self.tool_use_format else self.chat_format


class Token(NamedTuple):
    data: bytes  # maybe only part of a character
    is_special: bool  # then `data` is its name, which a reply's text leaves out


@dataclass(frozen=True, eq=False)
class Embedding:
    vector: NDArray[np.float32]
    prompt_tokens: int
    weights_version: int


@dataclass(frozen=True)
class Details:
    """A whole request's figures. Each is the output tensor of the same name."""

    used_seed: int
    queue_ms: float
    first_token_ms: float
    total_ms: float
    num_steps: int
    num_drafted_tokens: int
    num_accepted_tokens: int


@dataclass(frozen=True)
class Completion:
    """A whole reply or, from `stream`, the part of one sequence that is new."""

    text: str
    token_ids: list[int]
    finish_reason: str  # length, eos or stop; empty until the end
    prompt_tokens: int
    cached_tokens: int
    log_probs: list[float] = field(default_factory=list)
    cum_log_prob: float | None = None
    top_log_probs: list[dict[int, float]] = field(default_factory=list)  # for each token
    prompt_ids: list[int] = field(default_factory=list)
    prompt_log_probs: list[float] = field(default_factory=list)
    index: int = 0  # which of the request's sequences
    beam_score: float | None = None
    details: Details | None = None
    others: list["Completion"] = field(default_factory=list)  # the sequences after the first
    is_last: bool = True  # of the whole request
    weights_version: int = 0
    prompt_top_log_probs: list[dict[int, float]] = field(default_factory=list)  # the first is empty
    starts_in_thought: bool = False  # the prompt has opened a thought
