"""A pattern with look-aheads allows, through llguidance, just what Python's `re` matches."""

import itertools
import json
import re

import llguidance
import pytest

from nereid.engine.search.guides import compile_guide
from support.models import sentencepiece_style_tokenizer

ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
    r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)


@pytest.fixture(scope="module")
def tokenizer():
    own = sentencepiece_style_tokenizer()
    return llguidance.LLTokenizer(own.backend_tokenizer.to_str(), len(own), [2])


def matcher_of(tokenizer, pattern):
    return compile_guide(
        tokenizer, "json_schema", json.dumps({"type": "string", "pattern": pattern})
    )


@pytest.mark.parametrize(
    ("pattern", "ending"),
    [
        (r"^(?!-)[a-z-]{1,8}@example\.org$", "@example.org"),
        (ZOD_EMAIL, "@a.org"),
        (r"^(?=.*\d)(?=.{2,3}$)[a-z0-9]+$", ""),
        (r"^(?!a1|--$|\.)(?!.*-$).+$", ""),
        (r"^(?!.*a\d)(?!.*\.)", ""),
    ],
)
def test_leading_lookaheads_are_intersections(tokenizer, pattern, ending):
    start = matcher_of(tokenizer, pattern)
    assert not start.is_error(), start.get_error()
    for letters in (x for size in range(5) for x in itertools.product("a1-.", repeat=size)):
        text, matcher = "".join(letters) + ending, start.deep_copy()
        ids = [3 + byte for byte in json.dumps(text).encode()]
        is_allowed = matcher.consume_tokens(ids) and matcher.is_accepting()
        assert is_allowed == bool(re.search(pattern, text)), text


@pytest.mark.parametrize(
    "pattern", [r"^(?!.*admin)\w+$", r"^(?!(a|b)c)\w+$", r"^a(?!b)\w", "^(?=a"]
)
def test_any_other_is_refused(tokenizer, pattern):
    assert matcher_of(tokenizer, pattern).is_error()
