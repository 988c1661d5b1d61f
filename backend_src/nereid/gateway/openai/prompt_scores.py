"""vLLM's `prompt_logprobs`, for a completion of either kind."""

from dataclasses import replace
from itertools import islice
from typing import Any

from nereid.gateway.vocabulary import Vocabulary, finite
from nereid_client import Completion


def prompt_log_probs(first: Completion, count: int, vocabulary: Vocabulary) -> list[Any]:
    """For each prompt token but the first, its score and those of the `count` likeliest, by id.

    A token's rank is null if it is not among those that the server returned.
    """
    tops = first.prompt_top_log_probs or [{}] * len(first.prompt_ids)
    entries: list[Any] = [None]
    for token, log_prob, top in islice(
        zip(first.prompt_ids, first.prompt_log_probs, tops, strict=True), 1, None
    ):
        ranks = {other: rank for rank, other in enumerate(top, 1)}
        shown = {token: log_prob} | dict(islice(top.items(), count))
        entries.append(
            {
                str(x): {
                    "logprob": finite(value),
                    "rank": ranks.get(x),
                    "decoded_token": vocabulary.label(x),
                }
                for x, value in shown.items()
            }
        )
    return entries


def with_fewer_alternatives(part: Completion, count: int) -> Completion:
    """Keeps `count` top log probabilities a token. `prompt_logprobs` may have asked for more."""

    def cut(tops: list[dict[int, float]]) -> list[dict[int, float]]:
        return [dict(islice(top.items(), count)) for top in tops]

    tops, prompt_tops = cut(part.top_log_probs), cut(part.prompt_top_log_probs)
    return replace(part, top_log_probs=tops, prompt_top_log_probs=prompt_tops)
