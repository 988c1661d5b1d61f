"""Requests for a tiny model, drawn from the declared options, so that a new one is covered too."""

import json
import math

import numpy as np
from hypothesis import strategies as st
from msgspec import inspect

from nereid.declared import fields_of
from nereid.options import EmbeddingOptions, Options, PromptOptions

VOCABULARY = 323
IDS = st.integers(0, VOCABULARY - 1)
TEXT = st.text("abct he.\n\0é🌊", max_size=8) | st.sampled_from(["</s>", "<s>", "the sea " * 9])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 10**12) | TEXT,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["type", "enum", "items", "$ref", "anyOf", "minLength", "tools"]),
            inner | st.sampled_from(["#", "string", "array", "integer"]),
            max_size=3,
        )
    ),
    max_leaves=6,
).map(json.dumps)
MESSAGES = st.lists(
    st.fixed_dictionaries(
        {"role": st.sampled_from(["user", "user", "assistant", "tool"]), "content": TEXT}
    ),
    max_size=3,
)
PROMPTS = st.one_of(
    TEXT,
    MESSAGES,
    st.lists(IDS, min_size=1, max_size=40),
    st.sampled_from([15, 16, 17, 100, 126, 127, 128, 255, 256]).map(lambda length: [9] * length),
)
GUIDES = st.one_of(
    st.tuples(st.just("json"), st.just("")),
    st.tuples(st.just("json_schema"), JSON),
    st.tuples(st.just("regex"), st.text("ab.*+?|()[]{}1,\\", max_size=6)),
    st.tuples(st.just("regex"), st.sampled_from(["(ab|cd){2,9}", "🌊+", "a?", "[a-z ]*"])),
    st.tuples(st.just("ebnf_grammar"), st.sampled_from(['start: start "a" | "b"', "start: start"])),
)


def _valid(kind):
    """Within the declared limits, and often at them."""
    match kind:
        case inspect.BoolType():
            return st.booleans()
        case inspect.LiteralType():
            return st.sampled_from(kind.values)
        case inspect.IntType(ge=low, le=None):
            return IDS | st.just(low)
        case inspect.IntType(ge=low, le=high):
            return st.integers(max(low, -3), min(high, 20)) | st.sampled_from([low, high])
        case inspect.FloatType(le=high):
            low = 1e-38 if kind.ge is None else kind.ge
            return st.floats(low, high) | st.floats(max(low, 0), 1) | st.sampled_from([low, high])
        case inspect.VarTupleType():
            return st.lists(_valid(kind.item_type), max_size=4)
    return TEXT


def _wild(kind):
    """Of a type that a tensor can carry, but of any value."""
    match kind:
        case inspect.IntType():
            return st.sampled_from([-(2**31), -1, 0, VOCABULARY, 2**31 - 1])
        case inspect.FloatType():
            return st.sampled_from([math.nan, math.inf, -math.inf, -1.0, -0.0, 1e-45, 3e38])
        case inspect.VarTupleType():
            return st.lists(_wild(kind.item_type), min_size=1, max_size=2)
        case inspect.BytesType():
            return st.just([[0.0, 1.0]])
        case inspect.BoolType():
            return st.booleans()
    return TEXT | JSON


def _paired(keys, weights, items):
    pairs = st.lists(st.tuples(items, st.floats(-1e4, 1e4)), min_size=1, max_size=4)
    return pairs.map(lambda each: {keys: [k for k, _ in each], weights: [w for _, w in each]})


def _draft(ids, logit):
    return {"draft_input_ids": ids, "draft_logits": np.full((len(ids), VOCABULARY), logit)}


# These are valid only together.
GROUPS = [
    GUIDES.map(lambda g: {"guided_decoding_guide_type": g[0], "guided_decoding_guide": g[1]}),
    _paired("logit_bias_ids", "logit_bias_weights", IDS),
    _paired("embedding_bias_words", "embedding_bias_weights", TEXT),
    st.builds(_draft, st.lists(IDS, min_size=1, max_size=5), st.sampled_from([0, 3e38, -3e38])),
    st.fixed_dictionaries({"chat_template_kwargs": JSON}),
]
GROUPED = ("guided_", "logit_bias", "embedding_bias", "draft_logits", "chat_template", "lora_")


def _options(struct, groups=()):
    def each(fields, values):
        return [st.fixed_dictionaries({field.name: values(field.type)}) for field in fields]

    fields = fields_of(struct) + fields_of(PromptOptions)
    alone = [field for field in fields_of(struct) if not field.name.startswith(GROUPED)]
    valid = st.lists(st.one_of(*each(alone, _valid), *groups, *groups), min_size=3, max_size=12)
    wild = st.one_of(*each(fields, _wild), *each(fields_of(PromptOptions), _valid), GROUPS[-1])
    return st.builds(
        lambda parts, spoiler, is_spoiled: {
            name: value for part in parts + [spoiler] * is_spoiled for name, value in part.items()
        },
        valid,
        wild,
        st.sampled_from([False, False, False, True]),
    )


def _short(options):
    """Most replies are cut short, to leave time for more of them."""
    return {"max_tokens": 12} | options


REPLY_OPTIONS = _options(Options, GROUPS[:-1]).map(_short)
EMBEDDING_OPTIONS = _options(EmbeddingOptions)
