import numpy as np
import pytest
import torch

from nereid import LLM, InvalidRequest
from support.models import greedy, random_ids

PROMPTS = [random_ids(256)[:length] for length in (256, 100, 33, 1)]


@pytest.fixture(scope="module", params=["dynamic", "static"])
def llm(request, tiny):
    return LLM(str(tiny[0]), shapes=request.param, max_buckets=8, max_prefill_tokens=40)


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_they_are_transformers_final_states_even_from_a_cached_prefix(llm, tiny, pooling):
    states = [tiny[1].model(torch.tensor([ids])).last_hidden_state[0] for ids in PROMPTS]
    expected = torch.stack([own[-1] if pooling == "last" else own.mean(0) for own in states])
    stream = llm.stream(random_ids(9), max_tokens=30)
    made = next(stream).token_ids
    np.testing.assert_allclose(llm.embed(PROMPTS, pooling=pooling), expected, atol=1e-4)
    unit = llm.embed(PROMPTS, pooling=pooling, normalize=True)
    np.testing.assert_allclose(unit, torch.nn.functional.normalize(expected), atol=1e-5)
    made += [token for part in stream for token in part.token_ids]
    assert made == greedy(tiny[1], random_ids(9), 30)
    assert llm._engine.stats().kv_pages_used == 0


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (random_ids(257), {}, "257 tokens, and the context holds 256;"),
        ([], {}, "empty"),
        ([999], {}, "999 is not in 0 to 322"),
        ("text", {"pooling": "max"}, "pooling: expected one of last, mean"),
        ("text", {"max_tokens": 3}, "max_tokens"),
    ],
)
def test_what_cannot_be_embedded(llm, prompt, options, message):
    with pytest.raises(InvalidRequest, match=message):
        llm.embed([prompt], **options)
