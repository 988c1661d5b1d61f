"""Whatever the sampling parameters hold, the one error is a refusal. Another would end no reply."""

import json
import sys
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import settings as limits
from hypothesis import strategies as st

from nereid.backend.vllm.sampling import GUIDES, NAMES, NO_OP_VALUES, in_vllm_terms, read_sampling
from nereid.errors import InvalidRequest

KEYS = [*NAMES, *NO_OP_VALUES, *GUIDES, "logit_bias", "best_of", "lora_name"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-9, 9) | st.text("-1.en[", max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["json", "choice", "regex", "7"]), inner, max_size=2)
    ),
    max_leaves=4,
)


@limits(max_examples=500)
@given(st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=2))
def test_a_refusal_names_a_parameter_that_was_sent(sampling):
    named = None
    try:
        read_sampling(json.dumps(sampling), stream=False)
    except InvalidRequest as error:
        named = in_vllm_terms(str(error)).partition(":")[0]
    assert named in (None, *sampling)


@pytest.mark.parametrize("name", ["stop", "detokenize", "structured_outputs", "logit_bias"])
def test_nesting_around_pythons_limit(name):
    passed = []
    for depth in range(sys.getrecursionlimit() - 150, sys.getrecursionlimit() + 2):
        with suppress(InvalidRequest):
            nested = "[" * depth + "]" * depth
            passed.append(read_sampling(f'{{"{name}": {{"7": {nested}}}}}', stream=False))
    assert not passed
