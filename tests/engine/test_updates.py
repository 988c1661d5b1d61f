"""Replacing the weights under running requests."""

import pytest
import torch
from safetensors.torch import load_file

from nereid import LLM, InvalidRequest, NereidError, Overloaded
from nereid.options import Options
from standins.streamed import install
from support.models import greedy, random_ids, save_tiny

PROMPT = random_ids(40)


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("newer")
    model = save_tiny(folder)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder, model


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_running_requests_finish_on_the_old_and_waiting_ones_get_the_new(
    tiny, newer, device, monkeypatch
):
    install(monkeypatch, "cuda")
    settings = {"max_batch_size": 2, "max_buckets": 8, "kv_cache_tokens": 96, "speculation": "off"}
    engine = LLM(str(tiny[0]), device=device, **settings)._engine
    graphs, prompts = engine._monitor.device.graph_count, {n: random_ids(40, n) for n in range(2)}
    prompts[2] = prompts[0]
    for name, prompt in prompts.items():
        engine.submit(str(name), prompt, Options(max_tokens=20, ignore_eos=True))
    outputs = engine.step() + engine.step()
    engine.update("update", str(newer[0]))
    with pytest.raises(Overloaded, match="another update"):
        engine.update("second", str(newer[0]))
    while engine.busy:
        outputs += engine.step()
    for name, (model, version) in enumerate([(tiny[1], 0), (tiny[1], 0), (newer[1], 1)]):
        own = [output for output in outputs if output.request_id == str(name)]
        expected = greedy(model, prompts[name], 20, eos_token_id=None)
        assert [token for output in own for token in output.ids] == expected
        assert {(output.weights_version, output.cached_tokens) for output in own} == {(version, 0)}
    assert engine.stats().preemptions_total > 0
    assert engine._monitor.device.graph_count == graphs


def test_a_dict_of_tensors_is_taken_whole_or_not_at_all(tiny, newer):
    llm, tensors = LLM(str(tiny[0])), load_file(newer[0] / "model.safetensors")
    with pytest.raises(InvalidRequest, match=r"lm_head\.weight"):
        llm.update_weights({k: v for k, v in tensors.items() if k != "lm_head.weight"})
    reply = llm.generate(PROMPT, max_tokens=9)
    assert (reply.token_ids, reply.weights_version) == (greedy(tiny[1], PROMPT, 9), 0)
    assert llm.update_weights(tensors) == 1
    reply = llm.generate(PROMPT, max_tokens=9)
    assert (reply.token_ids, reply.weights_version) == (greedy(newer[1], PROMPT, 9), 1)
    assert llm.update_weights(tiny[0]) == 2
    assert llm.generate(PROMPT, max_tokens=9).token_ids == greedy(tiny[1], PROMPT, 9)


def test_an_update_that_waits_too_long_is_given_up(tiny, newer):
    llm = LLM(str(tiny[0]), update_wait_seconds=1e-9, speculation="off")
    stream = llm.stream(PROMPT, max_tokens=30)
    next(stream)
    with pytest.raises(Overloaded, match="nothing changed"):
        llm.update_weights(newer[0])
    assert llm.generate(PROMPT, max_tokens=9).token_ids == greedy(tiny[1], PROMPT, 9)


def test_half_written_weights_are_never_served(tiny, newer, monkeypatch):
    llm = LLM(str(tiny[0]))
    monkeypatch.setattr(llm._engine._updates, "_plan", lambda _: (1 / n for n in (1, 0)))
    with pytest.raises(ZeroDivisionError):
        llm.update_weights(newer[0])
    with pytest.raises(NereidError, match="failed halfway"):
        llm.generate(PROMPT)
