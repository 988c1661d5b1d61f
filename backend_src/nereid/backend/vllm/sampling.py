"""Turns vLLM's sampling parameters into Nereid's options."""

import re
from typing import Any

import msgspec

from nereid.backend.tensors import DeliveryOptions
from nereid.declared import build
from nereid.errors import InvalidRequest
from nereid.options import Options, PromptOptions

# vLLM's names, and ours.
NAMES = {
    "n": "num_return_sequences",
    "stop": "stop_words",
    "logprobs": "num_top_log_probs",
    "truncate_prompt_tokens": "truncate",
} | {
    name: name
    for name in (
        *("max_tokens", "min_tokens", "stop_token_ids", "ignore_eos", "bad_words"),
        *("temperature", "top_k", "top_p", "min_p", "seed"),
        *("repetition_penalty", "presence_penalty", "frequency_penalty", "skip_special_tokens"),
        "lora_name",
        # vLLM has none of these.
        *("speculation", "priority", "deadline_ms", "cache_salt", "traceparent"),
    )
}
# vLLM's defaults. As in its backend, the model's generation config changes none of them.
DEFAULTS = {
    **{"max_tokens": 16, "min_tokens": 0, "stop_words": (), "beam_width": 1},
    **{"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1},
    **{"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0},
}
# Parameters that are not implemented, each with the one value that is accepted, as it does nothing.
NO_OP_VALUES = {
    "include_stop_str_in_output": False,
    "spaces_between_special_tokens": True,
    "detokenize": True,
    "use_beam_search": False,
    "length_penalty": 1,
    "early_stopping": False,
}
GUIDES = ("structured_outputs", "guided_decoding")  # the second is the older name
_VLLM_NAMES = {ours: theirs for theirs, ours in NAMES.items()} | {
    "logit_bias_ids": "logit_bias",
    "logit_bias_weights": "logit_bias",
    "guided_decoding_guide": GUIDES[0],
}


def read_sampling(text: str, stream: bool) -> tuple[Options, PromptOptions, DeliveryOptions]:
    given = _object("sampling_parameters", text.removeprefix("\ufeff") or "{}")
    values: dict[str, Any] = dict(DEFAULTS)
    for name, value in given.items():
        if value is not None or name == "max_tokens":  # a null max_tokens lifts the limit
            values |= _translated(name, value, given)
    truncation = {"truncate": values.pop("truncate", None)}
    delivery = {"stream": stream, "skip_special_tokens": values.pop("skip_special_tokens", True)}
    return (
        build(Options, values, InvalidRequest),
        build(PromptOptions, truncation, InvalidRequest),
        build(DeliveryOptions, delivery, InvalidRequest),
    )


def in_vllm_terms(error: str) -> str:
    """Replaces the option's name at the start of an error with vLLM's name for it."""
    name, colon, reason = error.partition(":")
    return _VLLM_NAMES.get(name, name) + colon + reason


def _translated(name: str, value: Any, given: dict[str, Any]) -> dict[str, Any]:
    if name in ("top_k", "seed") and value in (-1, "-1"):  # vLLM's way to say none
        return {}
    if name == "nereid_key":  # without `sampling_parameters` these are the request's parameters
        return {}
    if name == "stop" and isinstance(value, str):
        return {"stop_words": [value]}
    if name == "logprobs":  # even 0 of them gives the chosen token's
        return {"num_top_log_probs": value, "return_log_probs": True}
    if name in NAMES:
        return {NAMES[name]: value}
    if name == "logit_bias":
        biases = _object(name, value)
        return {"logit_bias_ids": list(biases), "logit_bias_weights": list(biases.values())}
    if name in GUIDES:
        if all(given.get(each) is not None for each in GUIDES):
            raise InvalidRequest(f"{name}: send only one of {' and '.join(GUIDES)}")
        kind, guide = _guide(name, _object(name, value))
        return {"guided_decoding_guide_type": kind, "guided_decoding_guide": guide}
    accepted = NO_OP_VALUES | {"best_of": given.get("n") or 1}
    if name not in accepted:
        raise InvalidRequest(f"{name:.60}: this sampling parameter is not supported")
    if value != accepted[name] and str(value).lower() != str(accepted[name]).lower():
        raise InvalidRequest(f"{name}: only {str(accepted[name]).lower():.20} is supported")
    return {}


def _guide(name: str, fields: dict[str, Any]) -> tuple[str, str]:
    # Clients send all of vLLM's fields, with the unused ones null or false.
    used = {key: value for key, value in fields.items() if value is not None and value is not False}
    match list(used.items()):
        case [("json", str(schema))]:
            return "json_schema", schema
        case [("json", dict(schema))]:
            return "json_schema", msgspec.json.encode(schema).decode()
        case [("json_object", True)]:
            return "json", ""
        case [("regex", str(pattern))]:
            return "regex", pattern
        case [("grammar", str(grammar))]:
            return "ebnf_grammar", grammar
        case [("choice", [_, *_] as choices)] if all(isinstance(x, str) for x in choices):
            return "regex", "|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", x) for x in choices)
    raise InvalidRequest(
        f"{name}: expected one of json, json_object, regex, grammar and choice, with a value of "
        f"its type (given {', '.join(used) or 'none':.120})"
    )


def _object(name: str, value: Any) -> dict[str, Any]:
    """Reads an object, or its JSON text, since Triton's request parameters cannot be objects."""
    try:
        if isinstance(value, str):
            return msgspec.json.decode(value, type=dict[str, Any])
        return msgspec.convert(value, dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as cause:
        raise InvalidRequest(f"{name}: {cause}") from None
