"""How one request is decoded. Each field is also an input tensor of the same name."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from nereid.errors import InvalidRequest

MAX_SEQUENCES = 16
MAX_DRAFT_LENGTH = 63
MAX_DRAFT_ROWS = 512  # in a step, as each needs a row of logits
MAX_TOP_LOG_PROBS = 20
MAX_SCHEMA_DEPTH = 100
MAX_PRIORITY = 1000
MAX_GUIDE_CHARACTERS = 65536
MAX_HELD_IMAGE_BYTES = 1 << 30  # of files: by an engine's requests, and again by all conversations
MAX_LORA_NAME = 128

Speculation = Literal[
    "off", "auto", "ngram", "draft", "jacobi", "lookahead", "medusa", "eagle", "redrafter", "mtp"
]


def _between(low: float, high: float, description: str) -> Meta:
    return Meta(ge=low, le=high, description=description)


def _from(low: int, description: str) -> Meta:
    return Meta(ge=low, le=2**31 - 1, description=description)


def _up_to(length: int, description: str) -> Meta:
    return Meta(max_length=length, description=description)


def _about(description: str) -> Meta:
    return Meta(description=description)


Words = tuple[Annotated[str, Meta(max_length=256)], ...]
Ids = tuple[Annotated[int, Meta(ge=0, le=2**31 - 1)], ...]
Weights = tuple[Annotated[float, Meta(ge=-1e4, le=1e4)], ...]

# For replies and embeddings alike.
Priority = Annotated[int, _between(-MAX_PRIORITY, MAX_PRIORITY, "Lower numbers run first.")]
Deadline = Annotated[int, _from(1, "The request fails if it has not ended within this time.")]
Salt = Annotated[
    str, _up_to(256, "Cached prefixes are shared only among requests with the same salt.")
]
LoraName = Annotated[str, _up_to(MAX_LORA_NAME, "A LoRA adapter. Unset: the base model.")]
Traceparent = Annotated[str, _up_to(128, "The caller's span, as in W3C Trace Context.")]


class Options(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """None means unset: the model's generation config decides."""

    max_tokens: (
        Annotated[int, _from(1, "The most new tokens. The context's end is a limit too.")] | None
    ) = None
    min_tokens: (
        Annotated[int, _from(0, "No EOS or stop ends the reply before this many tokens.")] | None
    ) = None
    stop_words: Annotated[Words, _up_to(32, "The text ends before the first of these.")] | None = (
        None
    )
    stop_token_ids: Annotated[Ids, _up_to(32, "Tokens that end the reply, and add no text.")] = ()
    end_id: Annotated[int, _from(-1, "Replaces the model's EOS ids. -1 leaves none.")] | None = None
    ignore_eos: Annotated[bool, _about("No EOS id ends the reply.")] = False

    do_sample: Annotated[bool, _about("Sample even if the generation config does not.")] = False
    temperature: Annotated[float, _between(0, 100, "0 is greedy.")] | None = None
    top_k: Annotated[int, _from(0, "Sample among the k likeliest tokens. 0 is off.")] | None = None
    top_p: (
        Annotated[float, _between(0, 1, "Sample within this much probability. 0 is greedy.")] | None
    ) = None
    min_p: (
        Annotated[float, _between(0, 1, "Drop tokens below this share of the likeliest one.")]
        | None
    ) = None
    typical_p: (
        Annotated[float, Meta(gt=0, le=1, description="Keep this mass of the most typical tokens.")]
        | None
    ) = None
    epsilon_cutoff: (
        Annotated[float, _between(0, 1, "Drop tokens below this probability.")] | None
    ) = None
    eta_cutoff: (
        Annotated[float, _between(0, 1, "The same, but lower where the entropy is high.")] | None
    ) = None
    seed: Annotated[int, Meta(ge=0, description="Makes sampling repeatable.")] | None = None

    repetition_penalty: (
        Annotated[float, _between(0.01, 100, "Divides the logits of prompt and reply tokens.")]
        | None
    ) = None
    presence_penalty: Annotated[
        float, _between(-2, 2, "Subtracted from the logit of each token already in the reply.")
    ] = 0.0
    frequency_penalty: Annotated[
        float, _between(-2, 2, "Subtracted once for each time a token is in the reply.")
    ] = 0.0
    bad_words: Annotated[Words, _up_to(256, "Words whose tokens may not be completed.")] = ()
    embedding_bias_words: Annotated[Words, _up_to(256, "Words whose logits are shifted.")] = ()
    embedding_bias_weights: Annotated[Weights, _up_to(256, "The shift for each word.")] = ()
    logit_bias_ids: Annotated[Ids, _up_to(4096, "Tokens whose logits are shifted.")] = ()
    logit_bias_weights: Annotated[Weights, _up_to(4096, "The shift for each id.")] = ()
    guided_decoding_guide_type: Annotated[
        Literal["", "json", "json_schema", "regex", "ebnf_grammar"],
        _about("What the text is held to. `json` is any object, and takes no guide."),
    ] = ""
    guided_decoding_guide: Annotated[
        str, _up_to(MAX_GUIDE_CHARACTERS, "The schema, regex or grammar.")
    ] = ""
    guide_after_thought: Annotated[
        bool, _about("The reply may begin with a thought, and the guide holds from its end.")
    ] = False
    thinking_budget: (
        Annotated[int, _from(0, "A thought is closed once it has this many tokens.")] | None
    ) = None

    num_return_sequences: Annotated[
        int, _between(1, MAX_SEQUENCES, "Samples to draw, or the best beams to return.")
    ] = 1
    beam_width: Annotated[int, _between(1, MAX_SEQUENCES, "Above 1, search with beams.")] | None = (
        None
    )
    length_penalty: (
        Annotated[float, _between(-10, 10, "A beam's score is divided by its length to this.")]
        | None
    ) = None
    early_stopping: (
        Annotated[bool, _about("End the search once `beam_width` beams have finished.")] | None
    ) = None

    speculation: (
        Annotated[Speculation, _about("The drafter. Unset: the server's `--speculation`.")] | None
    ) = None
    draft_length: (
        Annotated[
            int, _between(1, MAX_DRAFT_LENGTH, "The most draft tokens in a step; Jacobi's window.")
        ]
        | None
    ) = None
    draft_input_ids: Annotated[Ids, _up_to(8192, "A guess at how the reply begins.")] = ()
    draft_logits: Annotated[
        bytes, _about("For each of them, the row of logits that it was drawn from.")
    ] = b""

    return_log_probs: Annotated[
        bool, _about("Return log probabilities, taken before penalties and temperature.")
    ] = False
    num_top_log_probs: Annotated[
        int,
        _between(0, MAX_TOP_LOG_PROBS, "Return this many of the likeliest tokens at each place."),
    ] = 0
    return_prompt_log_probs: Annotated[
        bool, _about("Return `prompt_ids` and `prompt_log_probs`. The prefix cache is not read.")
    ] = False

    priority: Priority = 0
    deadline_ms: Deadline | None = None
    cache_salt: Salt = ""
    traceparent: Traceparent = ""
    lora_name: LoraName = ""

    def __post_init__(self) -> None:
        if (self.seed or 0) >= 2**64:  # a declared bound cannot be that large
            raise InvalidRequest("seed: expected int < 2**64")


def check_reply_size(log_probs: int, limit: int) -> None:
    """Limits log probabilities, which can make a reply thousands of times its request's size."""
    if log_probs > limit:
        raise InvalidRequest(
            f"the reply would hold {log_probs} log probabilities or more, and the limit is {limit} "
            "(--max-reply-log-probs); ask for fewer prompts, sequences or top log probabilities"
        )


class EmbeddingOptions(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How a text's final hidden states become one vector."""

    pooling: Annotated[
        Literal["last", "mean"], _about("The last token's state, or the mean of all.")
    ] = "last"
    normalize: Annotated[bool, _about("Scale the vector to length 1.")] = False

    priority: Priority = 0
    deadline_ms: Deadline | None = None
    cache_salt: Salt = ""
    traceparent: Traceparent = ""
    lora_name: LoraName = ""


class PromptOptions(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How a prompt becomes tokens."""

    truncate: (
        Annotated[int, _from(1, "Keep only the prompt's last n tokens, and its BOS.")] | None
    ) = None
    chat_template_kwargs: Annotated[
        str, _about("A JSON object for the chat template, such as `tools`.")
    ] = ""
    thinking: (
        Annotated[bool, _about("True opens a thinking block. False closes an empty one.")] | None
    ) = None
    add_special_tokens: (
        Annotated[bool, _about("Add the tokenizer's own, such as a BOS. Unset: to text only.")]
        | None
    ) = None
