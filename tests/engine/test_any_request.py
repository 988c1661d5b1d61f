"""Whatever is asked, alone or in a crowd, the engine goes on and a bystander is not harmed."""

from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nereid import LLM, InvalidRequest, Overloaded
from nereid.options import Options
from support.models import greedy, random_ids
from support.strategies import EMBEDDING_OPTIONS, PROMPTS, REPLY_OPTIONS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

BYSTANDER = random_ids(20)
CRAMPED = {"kv_cache_tokens": 256, "max_batch_size": 6, "max_queue": 2, "context_length": 128}
SERVERS = {
    "draft model": {"draft_model": "itself"},
    "static": {"shapes": "static", "max_prefill_tokens": 64, "max_buckets": 8},
    "window": {"attention_window": 64},
}
ASKS = st.one_of(
    *[st.tuples(PROMPTS, REPLY_OPTIONS, st.just(False))] * 2,
    st.tuples(st.lists(st.integers(3, 9), min_size=1, max_size=70), REPLY_OPTIONS, st.just(False)),
    st.tuples(PROMPTS, EMBEDDING_OPTIONS, st.just(True)),
)
# What follows each: nothing, so that the queue fills, some steps, or a step and its cancellation.
CROWDS = st.lists(st.tuples(ASKS, st.sampled_from([0, 0, 1, 3, -1])), min_size=6, max_size=12)


@pytest.mark.parametrize("server", SERVERS)
def test_every_request_ends_once_with_a_reply_or_a_reason(tiny, server):
    flags = {k: str(tiny[0]) if v == "itself" else v for k, v in SERVERS[server].items()}
    llm, expected = LLM(str(tiny[0]), **CRAMPED | flags), greedy(tiny[1], BYSTANDER, 16)
    engine, outcomes = llm._engine, Counter()

    @settings(max_examples=50, suppress_health_check=list(HealthCheck))
    @given(CROWDS)
    def check(crowd):
        engine.submit("bystander", BYSTANDER, Options(max_tokens=16))
        outputs, accepted = engine.step(), {"bystander"}
        for index, ((prompt, options, embeds), steps) in enumerate(crowd):
            if server == "window" and not embeds:  # which has no context to end a reply
                options = options | {"max_tokens": min(options["max_tokens"], 100)}
            try:
                llm._check(prompt, options, embeds).start(name := str(index))
            except (InvalidRequest, Overloaded) as error:
                outcomes[error.code] += 1
                continue
            accepted.add(name)
            for _ in range(abs(steps)):
                outputs += engine.step()
            if steps < 0 and not any(x.is_last and x.request_id == name for x in outputs):
                engine.cancel(name)
                accepted.remove(name)
        while engine.busy:
            outputs += engine.step()
        last = [output for output in outputs if output.is_last]
        assert sorted(output.request_id for output in last) == sorted(accepted)
        assert [output.error for output in last if output.error_code == "internal"] == []
        assert [t for x in outputs if x.request_id == "bystander" for t in x.ids] == expected
        assert engine.stats().kv_pages_used == 0
        outcomes.update(output.error_code for output in last if output.request_id != "bystander")

    check()
    assert outcomes[""] > 100, outcomes
    assert outcomes["invalid_request"] > 20, outcomes
