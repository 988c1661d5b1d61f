"""A tiny model through the static runner and the kernels, against transformers on the CPU."""

import numpy as np
import pytest
import torch

from nereid.devices.cpu import Cpu
from nereid.engine.runners.static import StaticRunner
from nereid.llm import LLM
from nereid.ops.quantize import format_for, quantize
from support.images import check_reply, noise, save_tiny_vision, turn
from support.logits import all_logits, make_engine
from support.loras import check_batch, save_two_loras
from support.models import greedy, random_ids, save_tiny
from support.traffic import assert_alike, mixed_requests

SMALL = {"shapes": "static", "kv_cache_tokens": 1024, "max_batch_size": 4, "weight_cache": "off"}
SMALL |= {"check_kernels": False}  # or plain torch would answer for a wrong kernel
# As little as shows each family's features, for the interpreter.
BARE = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
BARE_FAMILIES = {
    "deepseek_v3": {"num_key_value_heads": 2, "first_k_dense_replace": 0},
    "gemma2": {"num_hidden_layers": 2, "sliding_window": 4},
    "lfm2": {"num_hidden_layers": 2},
    "nemotron_h": {"num_hidden_layers": 3, "hybrid_override_pattern": "ME*"},
}
HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
DRAFTED_FAMILIES = {
    "qwen3_5_text": HYBRID | {"linear_num_key_heads": 1, "linear_num_value_heads": 2},
    "granitemoehybrid": HYBRID | {"mamba_n_heads": 2, "num_local_experts": 2},
    # Two sizes of head in one pool, and a last layer that reads the second's keys and values.
    "gemma4_text": {"num_hidden_layers": 3, "num_kv_shared_layers": 1, "sliding_window": 4}
    | {"layer_types": ["sliding_attention", "full_attention", "full_attention"]},
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 4},
}


@pytest.fixture
def settings(device, monkeypatch):
    from nereid.ops.cuda import CudaOps

    if device.type == "cuda":
        return SMALL | {"device": "cuda", "max_prefill_tokens": 64}
    monkeypatch.setattr(Cpu, "ops", lambda self, dtype: CudaOps(device, dtype))
    # Interpreting is slow: prepare only the shapes that are met, and with few idle programs.
    return SMALL | {"device": "cpu", "warmup_seconds": 0, "context_length": 32}


@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # padding rows hold anything
@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
def test_the_engine_gives_the_tokens_of_transformers(settings, device, tmp_path, family, caplog):
    is_slow = device.type == "cpu"
    if is_slow and family != "llama":
        pytest.skip("too slow to interpret")
    model = save_tiny(tmp_path, family, **{"num_key_value_heads": 1} if is_slow else {})
    lengths, count = ([10, 3], 3) if is_slow else ([150, 3, 17, 64, 1, 90], 40)
    prompts = [random_ids(length, seed=length) for length in lengths]
    with caplog.at_level("INFO"):
        llm = LLM(str(tmp_path), **settings)
    assert "Triton-language kernels" in caplog.text
    expected = [greedy(model, ids, count, eos_token_id=None) for ids in prompts]
    for speculation in ["off"] if is_slow else ["off", "ngram", "lookahead"]:
        options = {"max_tokens": count, "ignore_eos": True, "speculation": speculation}
        assert [reply.token_ids for reply in llm.generate_many(prompts, **options)] == expected


@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
@pytest.mark.parametrize(
    "family", ["mixtral", "deepseek_v3", "gemma2", "bloom", "int4", "lfm2", "nemotron_h"]
)
def test_families_give_the_logits_of_transformers(settings, device, tmp_path, family):
    is_slow = device.type == "cpu"
    sizes = {"hidden_size": 32} | (BARE | BARE_FAMILIES.get(family, {}) if is_slow else {})
    if family == "int4":
        settings |= {"quantize": "int4"}
        model = save_tiny(tmp_path, "llama", intermediate_size=64, **sizes)
        for name, weight in model.named_parameters():
            if weight.dim() == 2:
                form = format_for("int4" if ".layers." in name else "int8", weight.shape[1])
                weight.copy_(quantize(weight, form).dequantize())
    else:
        model = save_tiny(tmp_path, family, **sizes)
    runner = make_engine(tmp_path, **settings).runner
    assert isinstance(runner, StaticRunner)
    sequences = [random_ids(length, seed=length) for length in ([6] if is_slow else [90, 5, 41])]
    actual = np.concatenate(all_logits(runner, sequences, [5, 1] if is_slow else [20, 1, 1, 3]))
    expected = torch.cat([model(torch.tensor([ids])).logits[0] for ids in sequences]).numpy()
    np.testing.assert_allclose(actual, expected, atol=2e-4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
@pytest.mark.parametrize("family", DRAFTED_FAMILIES)
def test_a_reply_goes_on_from_a_draft_that_is_half_right(
    settings, device, tmp_path, family, caplog
):
    is_slow = device.type == "cpu"
    sizes = {"hidden_size": 32} | BARE | DRAFTED_FAMILIES[family] if is_slow else {}
    model = save_tiny(tmp_path, family, **sizes)
    prompt, count = (random_ids(5), 4) if is_slow else (random_ids(90), 40)
    tokens = greedy(model, prompt, count, eos_token_id=None)
    logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    with caplog.at_level("INFO"):
        llm = LLM(str(tmp_path), **settings, speculation="off")
    assert "Triton-language kernels" in caplog.text

    options = {"max_tokens": count, "ignore_eos": True, "return_log_probs": True}
    draft = [*tokens[:2], tokens[2] ^ 1]
    reply = llm.generate(prompt, draft_input_ids=draft, **options)
    assert reply.token_ids == tokens
    assert 0 < reply.details.num_accepted_tokens < reply.details.num_drafted_tokens
    np.testing.assert_allclose(reply.log_probs, logits.log_softmax(-1).amax(-1), atol=2e-4)
    if not is_slow:  # lookahead's drafts are trees
        assert llm.generate(prompt, speculation="lookahead", **options).token_ids == tokens


@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # padding rows hold anything
@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl", "qwen3_5", "idefics3"])
def test_images_give_the_replies_of_transformers(
    settings, device, tmp_path, family, caplog, monkeypatch
):
    is_slow = device.type == "cpu"
    if is_slow and family not in ("gemma3", "qwen3_vl"):
        pytest.skip("too slow to interpret")
    sizes, count = {}, 12
    cases = [
        ([turn(None, "what is it")], [noise(60, 25)]),
        ([turn(None, "what is it")], [noise(60, 25, seed=1)]),
        ([turn("compare ", None, "with", None)], [noise(30, 45), noise(20, 20)]),
        ([turn("no image")], []),
    ]
    if is_slow:
        sizes, count = {"num_attention_heads": 2, "num_key_value_heads": 1}, 2
        cases, settings = [([turn(None)], [noise(12, 8)])], settings | {"context_length": 80}
    # A GPU would otherwise round the inputs of the tower's float32 convolution to 10 bits.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    try:
        truth = save_tiny_vision(tmp_path, family, **sizes)
    except ImportError as lack:  # in transformers 5.17, Idefics3's processor needs torchvision
        pytest.skip(str(lack))
    with caplog.at_level("INFO"):
        llm = LLM(str(tmp_path), **settings, speculation="off")
    assert "Triton-language kernels" in caplog.text
    options = {"max_tokens": count, "ignore_eos": True, "num_top_log_probs": 20}
    replies = llm.generate_many([(m, {"images": images}) for m, images in cases], **options)
    for reply, case in zip(replies, cases, strict=True):
        check_reply(reply, truth.reply(*case, count))


@pytest.mark.parametrize("slots", [2, 1])
def test_adapters_in_one_batch_give_their_merged_models_tokens(settings, device, tmp_path, slots):
    if device.type == "cpu":
        pytest.skip("too slow to interpret")
    models = save_two_loras(tmp_path, save_tiny(tmp_path))
    adapters = {name: tmp_path / name for name in models if name}
    llm = LLM(str(tmp_path), lora=adapters, max_loras=slots, **settings)
    for speculation in ("off", "lookahead"):
        check_batch(llm, models, lengths=(150, 3), speculation=speculation)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_graphs_give_the_logits_of_eager_launches(settings, device, tmp_path, dtype):
    """Graphs are captured with no context at all, so a length read on the host would show."""
    if device.type == "cpu":
        pytest.skip("there are no graphs")
    model = save_tiny(tmp_path)
    sequences = [random_ids(length, seed=length) for length in (200, 5, 70)]
    results = []
    for graphs in ("replay", "off"):
        runner = make_engine(tmp_path, **settings, dtype=dtype, graphs=graphs).runner
        assert isinstance(runner, StaticRunner)
        results.append(np.concatenate(all_logits(runner, sequences, [1, 1, 1, 20, 3])))
    rounding = torch.finfo(getattr(torch, dtype)).eps
    np.testing.assert_allclose(*results, atol=16 * rounding, equal_nan=False)
    expected = torch.cat([model(torch.tensor([ids])).logits[0] for ids in sequences]).numpy()
    assert np.abs(results[0] - expected).mean() < 1e-5 + 8 * rounding


def test_replayed_sampling_gives_the_replies_of_the_hosts_sampler(settings, device, tmp_path):
    if device.type == "cpu":
        pytest.skip("there are no graphs")
    save_tiny(tmp_path)
    requests = mixed_requests(56)
    on_host = LLM(str(tmp_path), device="cpu", kernels="reference", weight_cache="off")
    replies = LLM(str(tmp_path), **settings).generate_many(requests)
    assert_alike(replies, on_host.generate_many(requests))
