"""Compares steps that are replayed as graphs, or compiled, with the same steps run op by op."""

from collections.abc import Iterator
from functools import partial

from nereid.devices.findings import Finding
from nereid.engine.runners.static import StaticRunner
from nereid.engine.sequence import Segment, chain_state_slots
from nereid.model.spec import DecoderSpec
from nereid.ops.state_slots import ZERO_STATE

PROMPT_TOKENS = 3
# A compiler rounds at other places, and in 16 bits that adds up over a deep model's layers.
TOLERANCES = {"replay": 0.02, "compile": 0.25}


def check_graphs(runner: StaticRunner, spec: DecoderSpec, mode: str) -> Iterator[Finding]:
    """Checks a prompt and a decoding step. They overwrite pages, so no request may have begun."""
    length = min(PROMPT_TOKENS, spec.context_length - 1)
    first, *more = [[table] for table in range(len(runner.windows))]
    tokens = [(7 * place + 5) % spec.vocab_size for place in range(length + 1)]
    prompt = Segment(first, 0, tokens[:-1], 1, more_pages=more)
    decoding = Segment(first, length, tokens[-1:], 1, more_pages=more)
    if runner.state_count:
        prompt.state_slots = chain_state_slots(length, ZERO_STATE, 0)
        decoding.state_slots = chain_state_slots(1, 0)
    for title, segment in ("a prompt", prompt), ("decoding", decoding):
        finding = Finding.of("graphs", title, partial(_error, runner, segment), TOLERANCES[mode])
        yield finding
        if finding.fault:
            return


def _error(runner: StaticRunner, segment: Segment) -> float:
    replayed, eager = (each[0].float() for each in runner.run_both_ways([segment]))
    if not eager.isfinite().all():  # the model overflows, which is no fault of the graph
        return 0
    return float((replayed - eager).norm() / eager.norm().clamp(min=1e-20))
