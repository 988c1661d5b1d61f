"""LoRA adapters in the engine, against the models that peft merges."""

import copy
import random
import shutil
from contextlib import suppress

import numpy as np
import pytest
import torch
from huggingface_hub import constants as hub_constants
from safetensors.torch import load_file, save_file

from nereid import LLM
from nereid.engine.lora import slots
from nereid.engine.lora.adapter import LoraAdapter
from nereid.engine.lora.catalog import LoraCatalog
from nereid.errors import InvalidRequest, Overloaded, StartupError
from nereid.ops.quantize import format_for, quantize
from nereid.options import Options
from nereid.serving.lora_record import LoraRecord, with_recorded_loras
from nereid.serving.protocol import ChangeLora
from nereid.serving.weights_record import RECORD_VARIABLE, WeightsRecord
from nereid.settings import Settings
from support import gguf_files
from support.loading import write_rules
from support.loras import COUNT, GREEDY, check_batch, check_reply, save_lora, save_two_loras
from support.models import edit_json, greedy, random_ids, save_tiny
from support.mtp import add_mtp

SMALL = {"kv_cache_tokens": 1024, "max_batch_size": 8, "max_prefill_tokens": 24, "threads": 1}
STATIC = {"shapes": "static", "warmup_seconds": 0}
PROMPT = random_ids(40)


@pytest.fixture(scope="module", autouse=True)
def _keep_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def serve(model, folder, names=("plain", "odd"), **settings):
    return LLM(str(model), lora={name: folder / name for name in names}, **SMALL | settings)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"kernels": "reference"},
        STATIC,
        {"max_loras": 1},
        {"tensor_parallel": 2, "max_loras": 1},
    ],
    ids=str,
)
def test_adapters_and_the_base_share_a_batch(tiny, adapters, settings):
    llm = serve(tiny[0], adapters[0], **settings)
    check_batch(llm, adapters[1], speculation="off")
    again = check_batch(llm, adapters[1], speculation="lookahead")
    assert [reply.cached_tokens for reply in again] == [32] * 3 + [0] * 3


LATENT = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
FAMILIES = {
    "gpt2": ["c_attn", "c_proj", "c_fc"],
    "bloom": "all-linear",
    "gemma3": ["q_proj", "k_proj", "o_proj", "gate_proj"],  # which also match the vision tower's
    "gemma4_text": "all-linear",
    "qwen3_5_text": "all-linear",
    "qwen3_next": ["in_proj_qkvz", "in_proj_ba", "q_proj", "shared_expert_gate"],
    "granitemoehybrid": ["in_proj", "input_linear", "output_linear"],
    "lfm2": "all-linear",
    "deepseek_v3": LATENT,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_way_of_stacking_cutting_and_naming_projections(family, tmp_path):
    base = save_tiny(tmp_path, family)
    merged = save_lora(tmp_path / "a", base, target_modules=FAMILIES[family])
    check_batch(serve(tmp_path, tmp_path, ["a"]), {"": base, "a": merged}, lengths=[30])


def test_on_a_quantized_base(tmp_path):
    base = save_tiny(tmp_path, hidden_size=32, intermediate_size=64)
    for name, weight in base.named_parameters():
        if weight.dim() == 2:
            form = format_for("int4" if ".layers." in name else "int8", weight.shape[1])
            weight.copy_(quantize(weight, form).dequantize())
    models = save_two_loras(tmp_path, base)
    check_batch(serve(tmp_path, tmp_path, quantize="int4"), models)


def test_on_a_gguf_file_whose_queries_and_keys_are_in_another_order(tiny, adapters, tmp_path):
    path = gguf_files.write(tmp_path / "m.gguf", *gguf_files.converted(tiny[0], tiny[1].config))
    check_batch(serve(path, adapters[0]), adapters[1])


def test_on_a_matrix_that_a_rule_splits_and_after_an_update(tiny, adapters, tmp_path):
    """Rounding k_proj alone leaves qkv in three parts."""
    base = copy.deepcopy(tiny[1])
    for layer in base.model.layers:
        weight = layer.self_attn.k_proj.weight
        weight.copy_(quantize(weight.flip(0), format_for("int8", weight.shape[1])).dequantize())
    models = save_two_loras(tmp_path, base)
    rules = write_rules(tmp_path, {"modules": "layers.*.self_attn.k_proj", "precision": "int8"})
    llm = serve(tiny[0], adapters[0], rules=rules)
    llm.generate(PROMPT, lora_name="plain", max_tokens=1)
    llm.update_weights(base.state_dict())
    check_batch(llm, models)


def test_with_the_checkpoints_own_drafter(tmp_path):
    add_mtp(tmp_path, base := save_tiny(tmp_path, "deepseek_v3"))
    merged = save_lora(tmp_path / "a", base, target_modules=LATENT)
    llm = serve(tmp_path, tmp_path, ["a"], speculation="mtp", max_lora_rank=4)
    assert check_batch(llm, {"": base, "a": merged})[1].details.num_drafted_tokens


def test_from_the_hubs_cache(roomy, adapters, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--acme--tuned", "0" * 40
    shutil.copytree(adapters[0] / "plain", repository / "blobs")
    for folder in ("refs", f"snapshots/{commit}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    for blob in (repository / "blobs").iterdir():
        (repository / "snapshots" / commit / blob.name).symlink_to(blob)
    monkeypatch.setattr(hub_constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", True)
    roomy.load_lora("tuned", "acme/tuned")
    check_reply(roomy.generate(PROMPT, lora_name="tuned", **GREEDY), adapters[1]["plain"], PROMPT)
    with pytest.raises(InvalidRequest, match="'other': it is not a folder, and the Hugging Face"):
        roomy.load_lora("other", "acme/other")


def test_beams_guides_embeddings_and_a_draft_model(tiny, adapters):
    llm, merged = serve(tiny[0], adapters[0], draft_model=str(tiny[0])), adapters[1]["odd"]
    check_batch(llm, adapters[1], speculation="draft")
    beams = llm.generate(PROMPT, lora_name="odd", beam_width=3, **GREEDY)
    assert beams.token_ids == greedy(merged, PROMPT, COUNT, num_beams=3, eos_token_id=None)
    guide = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "[a-c]{4}"}
    assert len(llm.generate(PROMPT, lora_name="odd", **guide).text) == 4
    expected = merged.model(torch.tensor([PROMPT])).last_hidden_state[0, -1]
    np.testing.assert_allclose(llm.embed([PROMPT], lora_name="odd")[0], expected, atol=2e-4)


def test_a_reply_has_the_same_bits_in_any_batch_and_slot(tiny, adapters):
    def bits(replies):
        return [(x.token_ids, x.log_probs) for reply in replies for x in (reply, *reply.others)]

    requests = [
        ((random_ids(7, seed % 2) * 9)[: 5 + 7 * seed], {"lora_name": name, "seed": seed} | more)
        for seed, more in enumerate([{}, {"temperature": 1}, {"beam_width": 2}, {}] * 2)
        for name in adapters[1]
    ]
    quiet = serve(tiny[0], adapters[0], dtype="bfloat16", max_loras=1, speculation="off")
    alone = [quiet.generate(prompt, **GREEDY | options) for prompt, options in requests]
    cramped = serve(tiny[0], adapters[0], ["odd", "plain"], dtype="bfloat16", kv_cache_tokens=128)
    assert bits(cramped.generate_many(requests, speculation="ngram", **GREEDY)) == bits(alone)
    assert cramped._engine.stats().preemptions_total


def test_a_request_keeps_its_version_and_the_cache_never_crosses_versions(tiny, tmp_path):
    llm = LLM(str(tiny[0]), max_lora_rank=4, max_loras=2, speculation="off", **SMALL)
    old = save_lora(tmp_path, tiny[1], seed=1)
    llm.load_lora("a", tmp_path)
    stream = llm.stream(PROMPT, lora_name="a", **GREEDY | {"max_tokens": 30})
    tokens = next(stream).token_ids

    new = save_lora(tmp_path, tiny[1], seed=2)
    with pytest.raises(InvalidRequest, match="'a' is already loaded"):
        llm.load_lora("a", tmp_path)
    llm.load_lora("a", tmp_path, replace=True)
    check_reply(reply := llm.generate(PROMPT, lora_name="a", **GREEDY), new, PROMPT)
    assert reply.cached_tokens == 0

    llm.unload_lora("a")
    with pytest.raises(InvalidRequest, match="no adapter 'a'"):
        llm.generate(PROMPT, lora_name="a")
    tokens += [token for part in stream for token in part.token_ids]
    assert tokens == greedy(old, PROMPT, 30, eos_token_id=None)


def run_to_end(engine, before_step=lambda step: None, least=0):
    """Gives each request's last output, in the order of their ends."""
    ends = {}
    for step in range(200):
        before_step(step)
        ends |= {output.request_id: output for output in engine.step() if output.is_last}
        if step >= least and not engine.busy:
            break
    return ends


def submit(engine, request_id, name, **options):
    options = {"max_tokens": 4, "ignore_eos": True, "speculation": "off"} | options
    engine.submit(request_id, [5, 6], Options(lora_name=name, **options))


def test_steady_requests_for_one_adapter_do_not_starve_another(tiny, adapters):
    engine = serve(tiny[0], adapters[0], max_loras=1)._engine

    def keep_asking(step):
        if step < 60:
            submit(engine, f"plain {step}", "plain")
        if step == 2:
            submit(engine, "odd", "odd")
            submit(engine, "cancelled", "odd")
            submit(engine, "base", "")
        if step == 3:
            usage = engine.lora_usage()
            assert (usage.running, usage.waiting) == ({"plain"}, {"plain", "odd"})
            engine.cancel("cancelled")

    ends = list(run_to_end(engine, keep_asking))
    assert ends.index("base") < ends.index("odd") < ends.index("plain 3")
    assert len(ends) == 62


def test_however_requests_end_their_slots_come_free(tiny, adapters, monkeypatch):
    engine = serve(tiny[0], adapters[0], max_loras=1, max_batch_size=2, max_queue=3)._engine
    monkeypatch.setattr(slots, "WRITING_SECONDS", 0)  # so that some end while theirs is written
    chance, names, cancelled = random.Random(0), {}, set()

    def ask_and_cancel(step):
        if step >= 120:
            return
        name, limits = chance.choice(list(adapters[1])), chance.choice([{}, {}, {"deadline_ms": 1}])
        with suppress(Overloaded):
            submit(engine, str(step), name, max_tokens=1, priority=-step // 30, **limits)
            names[str(step)] = name
        if chance.random() < 0.2:
            engine.cancel(request_id := chance.choice(list(names)[-3:]))
            cancelled.add(request_id)

    ends = run_to_end(engine, ask_and_cancel, least=120)
    assert ends.keys() | cancelled == names.keys()
    assert {output.error_code for output in ends.values()} >= {"", "overloaded"}
    truth = {name: greedy(model, [5, 6], 1) for name, model in adapters[1].items()}
    assert all(output.ids == truth[names[key]] for key, output in ends.items() if not output.error)
    for name in ("plain", "odd"):
        submit(engine, name, name)
    assert run_to_end(engine).keys() == {"plain", "odd"}


def test_others_go_on_while_an_adapter_is_read(tiny, adapters, monkeypatch):
    engine = serve(tiny[0], adapters[0], max_loras=1)._engine
    monkeypatch.setattr(slots, "WRITING_SECONDS", 0)  # so that each matrix takes a step
    submit(engine, "cold", "odd", max_tokens=1)
    submit(engine, "base", "")
    assert list(run_to_end(engine)) == ["base", "cold"]


def spoil(folder, value):
    tensors = load_file(path := folder / "adapter_model.safetensors")
    tensors[max(tensors)][-1, -1] = value
    save_file(tensors, path)


@pytest.mark.parametrize("settings", [STATIC, {"tensor_parallel": 2}], ids=str)
def test_an_adapter_that_cannot_be_read_fails_only_its_requests(tiny, adapters, tmp_path, settings):
    llm = serve(tiny[0], adapters[0], max_loras=2, max_lora_rank=19, **settings)
    for name in ("nan", "gone"):
        shutil.copytree(adapters[0] / "plain", tmp_path / name)
    spoil(tmp_path / "nan", torch.nan)
    for name in ("nan", "gone"):
        llm.load_lora(name, tmp_path / name)
    shutil.rmtree(tmp_path / "gone")
    for name in ("nan", "gone", "odd"):
        submit(llm._engine, name, name)
    errors = {name: output.error for name, output in run_to_end(llm._engine).items()}
    assert "v_proj holds a value that is not finite" in errors["nan"]
    assert "'gone': its files have changed or gone" in errors["gone"]
    assert not errors["odd"]
    check_batch(llm, adapters[1], lengths=[20])


def test_a_restart_needs_only_the_adapters_that_are_loaded(tiny, adapters, tmp_path, monkeypatch):
    monkeypatch.setenv(RECORD_VARIABLE, str(tmp_path / "state" / "record.json"))
    for name in ("first", "second", "gone", "nan"):
        shutil.copytree(adapters[0] / ("odd" if name == "second" else "plain"), tmp_path / name)
    spoil(tmp_path / "nan", torch.nan)
    settings, weights = Settings(lora=(f"a={tmp_path / 'first'}",)), WeightsRecord(0)
    record = LoraRecord(weights, LoraCatalog(settings))
    for name, path in {"a": "second", "gone": "gone", "nan": "nan"}.items():
        record.apply(ChangeLora("", name, LoraAdapter.of(name, tmp_path / path), replaces=True))
    for name in ("first", "gone"):
        shutil.rmtree(tmp_path / name)

    given = with_recorded_loras(settings, weights).lora
    llm = LLM(str(tiny[0]), lora=given, lora_dir=str(tmp_path), **SMALL)
    LoraRecord(weights, llm._engine.validator.loras)
    check_reply(llm.generate(PROMPT, lora_name="a", **GREEDY), adapters[1]["odd"], PROMPT)
    for name, cause in {"gone": "changed or gone", "nan": "not finite"}.items():
        with pytest.raises(InvalidRequest, match=cause):
            llm.generate(PROMPT, lora_name=name)


@pytest.fixture(scope="module")
def roomy(tiny):
    return LLM(str(tiny[0]), max_lora_rank=8, **SMALL)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"use_dora": True}, "use_dora = True: DoRA is not supported"),
        ({"modules_to_save": ["lm_head"]}, r"modules_to_save = \['lm_head'\]"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head is not a projection"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.lora_embedding_A is not supported"),
        ({"bias": "all"}, "bias = 'all'"),
        ({"init_lora_weights": "pissa"}, "'pissa' changes the base model"),
        ({"r": 9}, r"has rank 9, and the limit is 8 \(--max-lora-rank\)"),
    ],
    ids=str,
)
def test_what_is_not_supported_is_refused_by_name(tiny, roomy, tmp_path, config, cause):
    save_lora(tmp_path, tiny[1], **config)
    with pytest.raises(InvalidRequest, match=f"cannot load LoRA adapter 'a': .*{cause}"):
        roomy.load_lora("a", tmp_path)
    assert "a" not in roomy.loras


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ({"hidden_size": 32}, r"another base model: its .*down_proj is \[32, 72\]"),
        ({"num_hidden_layers": 3}, "layers.2.mlp.down_proj is not a projection"),
    ],
    ids=str,
)
def test_an_adapter_of_another_base_stops_the_start(tiny, tmp_path, sizes, cause):
    save_lora(tmp_path / "a", save_tiny(tmp_path, **sizes))
    with pytest.raises(StartupError, match=cause):
        serve(tiny[0], tmp_path, ["a"])


def test_files_as_people_have_them(roomy, adapters, tmp_path):
    """A pickle in float64, and a config from an old release, saved with a byte order mark."""
    tensors = load_file(adapters[0] / "plain" / "adapter_model.safetensors")
    torch.save({k: v.double() for k, v in tensors.items()}, tmp_path / "adapter_model.bin")
    config = tmp_path / "adapter_config.json"
    config.write_bytes(b'\xef\xbb\xbf{"peft_type": "LORA",\r\n"r": 4, "lora_alpha": 8}\r\n')
    roomy.load_lora("old", tmp_path)
    check_reply(roomy.generate(PROMPT, lora_name="old", **GREEDY), adapters[1]["plain"], PROMPT)

    config.write_text('{"peft_type": "LORA"}')
    for change, cause in [
        ({"r": 5}, "has rank 4, but adapter_config.json gives it 5"),
        ({"r": "4"}, "r = '4' in adapter_config.json is not a number"),
        ({"peft_type": "IA3"}, "peft_type = 'IA3'"),
    ]:
        edit_json(config, **change)
        with pytest.raises(InvalidRequest, match=cause):
            roomy.load_lora("a", tmp_path)
    config.unlink()
    with pytest.raises(InvalidRequest, match=r"adapter_config\.json is missing"):
        roomy.load_lora("a", tmp_path)


@pytest.mark.parametrize("given", ["a=x, b=my y=z", '["a=x", "b=my y=z"]'])
def test_the_variable_lists_adapters(monkeypatch, given):
    monkeypatch.setenv("NEREID_LORA", given)
    settings = Settings.from_environment()
    assert settings.lora_sources == {"a": "x", "b": "my y=z"}
    monkeypatch.setenv("NEREID_LORA", settings.as_environment()["NEREID_LORA"])
    assert Settings.from_environment() == settings


@pytest.mark.parametrize(
    ("given", "cause"),
    [(("x",), "NAME=PATH"), (("a,b=x",), "a name is"), (("a=x", "a=y"), "the same name")],
)
def test_bad_flags_are_refused(given, cause):
    with pytest.raises(StartupError, match=cause):
        Settings(lora=given)
