"""How one request is decoded. Each field is also an input tensor of the same name."""

from typing import Annotated

from msgspec import Meta, Struct


def _between(low: float, high: float, description: str) -> Meta:
    return Meta(ge=low, le=high, description=description)


def _from(low: int, description: str) -> Meta:
    return Meta(ge=low, le=2**31 - 1, description=description)


StopWord = Annotated[str, Meta(max_length=256)]


class Options(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """None means unset: the model's generation config decides."""

    max_tokens: (
        Annotated[int, _from(1, "The most new tokens. The context's end is a limit too.")] | None
    ) = None
    min_tokens: (
        Annotated[int, _from(0, "No EOS or stop word ends the reply before this many tokens.")]
        | None
    ) = None
    temperature: Annotated[float, _between(0, 100, "0 is greedy.")] | None = None
    top_k: Annotated[int, _from(0, "Sample among the k likeliest tokens. 0 is off.")] | None = None
    top_p: (
        Annotated[float, _between(0, 1, "Sample within this much probability. 0 is greedy.")] | None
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
    stop_words: (
        Annotated[
            tuple[StopWord, ...],
            Meta(max_length=32, description="The text ends before the first of these."),
        ]
        | None
    ) = None
    end_id: Annotated[int, _from(-1, "Replaces the model's EOS ids. -1 leaves none.")] | None = None
    ignore_eos: Annotated[bool, Meta(description="No EOS id ends the reply.")] = False
    return_log_probs: Annotated[
        bool, Meta(description="Return log probabilities, taken before penalties and temperature.")
    ] = False
