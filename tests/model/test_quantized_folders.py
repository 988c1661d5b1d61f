"""Folders that come quantized, against the dequantization of the libraries that wrote them."""

import hashlib
import json
import re
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from nereid import LLM, InvalidRequest, StartupError
from nereid.model.checkpoint import open_checkpoint
from nereid.model.folder import Folder
from nereid.model.shard import Shard
from nereid.ops.quantized import as_floats
from nereid.ops.reference import ReferenceOps
from support.gguf_files import assert_same_logits
from support.loading import load, write_rules
from support.models import edit_json, save_tiny
from support.published import FOLDER, NAMES, assert_true_logits, copy_of, engine_of, truth_of

DOWN = "model.layers.0.mlp.down_proj"
OPTIONS = {"max_tokens": 6, "ignore_eos": True, "return_log_probs": True}


def tensors_of(folder):
    return {each.key: each for each in open_checkpoint(str(folder)).weights.unclaimed()}


def edit_tensors(folder, change):
    """`change` gives the tensors to replace. None removes one."""
    state = load_file(folder / "model.safetensors")
    state = {k: v.clone() for k, v in (state | change(state)).items() if v is not None}
    save_file(state, folder / "model.safetensors")


def reply(folder, **settings):
    llm = LLM(str(folder), kv_cache_tokens=64, threads=1, dtype="float32", **settings)
    return llm.generate([3, 17, 8], **OPTIONS)


def assert_same_reply(one, other):
    assert one.token_ids == other.token_ids
    assert one.log_probs == pytest.approx(other.log_probs, abs=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_weights_stay_quantized_and_exact(name):
    found, digests = tensors_of(FOLDER / name), truth_of(name)["digests"]
    assert digests
    for key, digest in digests.items():
        stored, block = found[key], found[key].read_packed()
        whole = block.dequantize() + 0  # which makes every zero positive
        # The maker divides by NVFP4's global scale, where the kernels multiply.
        if block.format.steps is None:
            assert hashlib.sha256(whole.contiguous().numpy()).hexdigest()[:16] == digest, key
        part = slice(5, 27), slice(None) if block.format.reordered else slice(16, 48)
        assert as_floats(stored.read_packed(*part)).equal(whole[part])
        assert stored.read(part[0], slice(3, 10)).equal(whole[5:27, 3:10])


@pytest.mark.parametrize("kernels", ["reference", "auto"])
@pytest.mark.parametrize("name", NAMES)
def test_logits_are_those_of_the_dequantized_model(name, kernels):
    assert_true_logits(engine_of(FOLDER / name, kernels=kernels).runner, name)


@pytest.mark.parametrize("name", ["awq", "ct-act-order", "ct-nvfp4", "ct-fp8-block", "ct-experts"])
def test_default_settings_and_static_shapes(name):
    assert_true_logits(engine_of(FOLDER / name, dtype="auto").runner, name, atol=0.2)
    assert_true_logits(engine_of(FOLDER / name, shapes="static").runner, name)


@pytest.mark.parametrize("kernels", ["reference", "auto"])
@pytest.mark.parametrize("name", ["ct-w4a16", "ct-w8a16", "ct-nvfp4", "ct-fp8-channel", "awq"])
def test_a_matrix_takes_little_more_than_in_its_file(name, kernels):
    state = load_file(FOLDER / name / "model.safetensors")
    stored = sum(values.nbytes for key, values in state.items() if key.startswith(DOWN))
    copies = load(FOLDER / name, kernels=kernels)._buffers._copies[DOWN.removeprefix("model.")]
    held = (each for matrix in copies.values() for each in vars(matrix).values())
    assert sum(each.nbytes for each in held if torch.is_tensor(each)) <= 1.08 * stored


def test_modules_of_one_order_share_a_matrix_and_others_do_not():
    keys = load(FOLDER / "ct-act-order")._buffers._copies
    attention = [re.findall(r"(\w)_proj", key) for key in keys if "self_attn" in key]
    assert attention == [["q", "k"], ["v"], ["o"]]


def test_the_log_says_that_one_ignored_expert_costs_memory(caplog):
    load(FOLDER / "ct-experts")
    assert "1 of 7 matrices are larger than stored: experts that are not all" in caplog.text


@pytest.mark.parametrize("differing", [("gate", "up", "down"), ("up",)])
def test_an_expert_with_an_order_of_its_own(differing, tmp_path):
    """The others get the plain order. If its gate's order differs from its up's, it is floats."""
    folder, ids = copy_of("ct-experts", tmp_path), torch.arange(64, dtype=torch.int32) % 2
    keys = [f"model.layers.0.mlp.experts.2.{each}_proj.weight_g_idx" for each in differing]
    edit_tensors(folder, lambda _: dict.fromkeys(keys, ids))
    (plain := tmp_path / "plain").mkdir()
    floats = {key: stored.read().contiguous() for key, stored in tensors_of(folder).items()}
    save_file(floats, plain / "model.safetensors")
    (plain / "config.json").write_text((folder / "config.json").read_text())
    expected = reply(plain)
    assert expected.log_probs != reply(FOLDER / "ct-experts").log_probs
    for settings in ({}, {"kernels": "reference"}, {"shapes": "static"}):
        assert_same_reply(reply(folder, **settings), expected)
    formats = load(folder)._buffers._stored
    assert bool(formats["layers.0.mlp.experts.gate_up_proj"]) == (len(differing) == 3)


def test_gptq_v2_and_a_zero_point_of_0(tmp_path):
    """GPTQModel converts between the two formats by adding to whole words."""
    first = copy_of("gptq-4", tmp_path / "1")
    second = copy_of("gptq-4", tmp_path / "2", checkpoint_format="gptq_v2")
    key, ones = f"{DOWN}.qzeros", 0x11111111
    edit_tensors(second, lambda state: {k: v + ones for k, v in state.items() if "qzeros" in k})
    assert_true_logits(engine_of(second).runner, "gptq-4")
    edit_tensors(second, lambda state: {key: state[key] & ~0xF0})
    edit_tensors(first, lambda state: {key: ((state[key] + ones) & ~0xF0) - ones})
    one, other = (tensors_of(each)[f"{DOWN}.weight"].read() for each in (first, second))
    assert one.equal(other)
    assert (one[1] * one[1, :1]).view(-1, 32)[0].min() >= 0  # no code is below its zero point


def test_autogptqs_own_config_file_and_biases_of_zeros(tmp_path):
    folder = copy_of("gptq-4", tmp_path)
    edit_json(folder / "config.json", quantization_config=None)
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
    edit_tensors(folder, lambda _: {f"{DOWN}.bias": torch.zeros(64)})
    assert_true_logits(engine_of(folder).runner, "gptq-4")
    edit_tensors(folder, lambda _: {f"{DOWN}.bias": torch.ones(64)})
    with pytest.raises(StartupError, match=r"down_proj\.bias, for which the config has no place"):
        load(folder)


def save_fp8(folder, family, block, scale_fmt="float", **options):
    """Quantizes with transformers, and gives its model of the dequantized weights."""
    original = save_tiny(folder, family, **options)
    given = {"quant_method": "fp8", "weight_block_size": block, "scale_fmt": scale_fmt}
    owner = SimpleNamespace(quantization_config=SimpleNamespace(**given))
    state, quantized = load_file(folder / "model.safetensors"), {}
    for key, values in state.items():
        if "_proj" in key and values.dim() > 1 and "vision" not in key:
            # It takes only whole blocks, where DeepSeek's files also have a short last one.
            rows, inputs = values.shape[-2:]
            padding = (0, -inputs % block[1], 0, -rows % block[0]) if block else (0, 0)
            padded = torch.nn.functional.pad(values, padding)
            codes, scales = Fp8Quantize(owner)._quantize_one(key, padded).values()
            floats = Fp8Dequantize(owner)._dequantize_one(codes, scales, torch.float32)
            state[key], quantized[key] = (
                each[..., :rows, :inputs].contiguous() for each in (floats, codes)
            )
            quantized[f"{key}_scale_inv"] = scales if block else scales.squeeze()
            if not block:
                quantized[key.replace(".weight", ".activation_scale")] = torch.tensor(1.0)
    save_file(state, folder / "model.safetensors")
    model = type(original).from_pretrained(folder, attn_implementation="eager")
    save_file(state | quantized, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config)["quantization_config"] = given
    (folder / "config.json").write_text(json.dumps(config))
    return model


LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "v_head_dim": 16, "moe_intermediate_size": 48}


@pytest.mark.parametrize(
    ("family", "block", "options"),
    [
        ("deepseek_v3", [32, 32], LATENT),
        ("qwen3_moe", [16, 32], {"published": False, "moe_intermediate_size": 32}),
        ("qwen3_5_moe", [32, 32], {"scale_fmt": "ue8m0"}),
        ("mistral3", None, {}),
        ("qwen2_moe", [32, 32], {"num_experts": 4, "moe_intermediate_size": 32}),
    ],
)
def test_fp8_with_inverse_scales(family, block, options, tmp_path):
    model = save_fp8(tmp_path, family, block, hidden_size=64, **options)
    assert_same_logits(tmp_path, model)
    assert any(form and form.is_float for form in load(tmp_path)._buffers._stored.values())


def test_a_gpu_rounds_inputs_to_fp8_only_if_it_can_and_never_in_float32(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    rounds = []
    for capability, dtype in [((9, 0), torch.half), ((9, 0), torch.float), ((8, 0), torch.half)]:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, own=capability: own)
        rounds.append(ReferenceOps(torch.device("cuda"), dtype).multiplies_fp8)
    assert rounds == [True, False, False]


def test_each_rank_gets_its_own_part():
    assert_same_reply(reply(FOLDER / "awq", tensor_parallel=2), reply(FOLDER / "awq"))


def test_a_cut_inside_a_group_narrows_the_groups_or_is_refused():
    stored = tensors_of(FOLDER / "auto-round-mixed")[f"{DOWN}.weight"]
    assert [stored.format_of(range(stop)).group for stop in (128, 96, 80, 50)] == [64, 32, 16, 0]
    assert "groups of 64 are split without loss into groups of 32" in stored.widening_of(range(96))
    with pytest.raises(StartupError, match="choose another --tensor-parallel"):
        tensors_of(FOLDER / "awq")[f"{DOWN}.weight"].format_of(range(40))
    with pytest.raises(StartupError, match=r"act-order.*--tensor-parallel cannot split it"):
        load(FOLDER / "gptq-act-order", Shard(0, 2))


def test_a_live_update_takes_only_the_same_formats(tmp_path):
    llm = LLM(str(FOLDER / "gptq-act-order"), kv_cache_tokens=64, threads=1, dtype="float32")
    new, before = copy_of("gptq-act-order", tmp_path), llm.generate([3, 17, 8], **OPTIONS)
    edit_tensors(new, lambda state: {k: v.flip(0) for k, v in state.items() if "g_idx" in k})
    other = copy_of("gptq-act-order", tmp_path / "other")
    edit_tensors(other, lambda state: {key: None for key in state if "g_idx" in key})
    with pytest.raises(InvalidRequest, match="stored in another format"):
        llm.update_weights(str(other))
    llm.update_weights(str(new))
    after = llm.generate([3, 17, 8], **OPTIONS)
    assert after.log_probs == reply(new).log_probs != before.log_probs


def test_the_cache_holds_orders_and_follows_the_config(tmp_path, caplog):
    caplog.set_level("INFO")
    folder, cache = copy_of("gptq-act-order", tmp_path), str(tmp_path / "cache")
    for _ in range(2):
        assert_true_logits(engine_of(folder, weight_cache=cache).runner, "gptq-act-order")
    given = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=given | {"format": "gptq_v2"})
    load(folder, weight_cache=cache, dtype="float32")
    assert caplog.text.count("read the repacked weights") == 1


def test_rules_dequantize_modules_and_a_quantized_model_drafts(tmp_path):
    rules = write_rules(tmp_path, {"modules": "mlp", "precision": "full"})
    folder, expected = FOLDER / "ct-act-order", reply(FOLDER / "ct-act-order")
    assert load(folder, rules=rules)._buffers._placements["layers.0.mlp.down_proj"].format is None
    assert_same_reply(reply(folder, rules=rules), expected)
    assert_same_reply(reply(folder, draft_model=str(FOLDER / "gptq-4")), expected)


def group(**weights):
    return {"config_groups": {"group_0": {"weights": {"num_bits": 4} | weights}}}


def test_an_older_auto_round_gives_its_packing_as_the_backend(tmp_path):
    older = {"quant_method": "intel/auto-round", "backend": "auto_round:awq:gemm"}
    folder = copy_of("auto-round-awq", tmp_path, packing_format=None, **older)
    assert reply(folder).log_probs == reply(FOLDER / "auto-round-awq").log_probs


def test_modelopts_own_config_is_refused_by_name(tmp_path):
    save_tiny(tmp_path)
    (tmp_path / "hf_quant_config.json").write_text("{}")
    with pytest.raises(StartupError, match="quant_method 'modelopt'"):
        open_checkpoint(str(tmp_path))


@pytest.mark.parametrize("name", ["layers-0.safetensors", "gptq_model-4bit-32g.safetensors"])
def test_weights_with_another_name_are_downloaded(name, tmp_path, monkeypatch):
    (hub := tmp_path / "hub").mkdir()
    (cache := tmp_path / "cache").mkdir()
    weights = (hub := copy_of("gptq-4", hub)) / "model.safetensors"
    if name.startswith("layers"):
        index = {"weight_map": dict.fromkeys(load_file(weights), name)}
        (hub / "model.safetensors.index.json").write_text(json.dumps(index))
    weights.rename(hub / name)

    def download(model, allow_patterns, **options):
        for path in (path for pattern in allow_patterns for path in hub.glob(pattern)):
            (cache / path.name).write_bytes(path.read_bytes())
        return cache

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert reply("someone/model").log_probs == reply(FOLDER / "gptq-4").log_probs


HADAMARD = {"config_groups": {"u": {"apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'"),
        ("awq", {"version": "GEMV"}, "version 'gemv'"),
        ("gptq-4", {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ("gptq-4", {"bits": 5}, "bits 5"),
        ("gptq-4", {"adapter": {"name": "lora"}}, "adapter = "),
        ("auto-round-3", {"packing_format": "mlx"}, "packing_format 'mlx'"),
        ("auto-round-3", {"packing_format": None, "backend": "auto_round:exllamav2"}, "exllamav2"),
        ("ct-w8a8", group() | {"format": "marlin-24"}, "format 'marlin-24'"),
        ("ct-w8a8", group(type="float", num_bits=6), "num_bits 6"),
        ("ct-w8a8", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
        ("ct-w8a8", {"transform_config": HADAMARD}, "location 'input'"),
        ("ct-w8a8", {"quant_method": "fp8", "fmt": "e5m2"}, "fmt 'e5m2'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_scheme_is_refused_before_a_download(name, changes, message, tmp_path, monkeypatch):
    monkeypatch.setattr(Folder, "download", lambda *_: pytest.fail("it fetched weights"))
    with pytest.raises(StartupError, match=message):
        open_checkpoint(str(copy_of(name, tmp_path, **changes)))


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("awq", "qzeros", None, r"holds .*down_proj\.qweight without .*down_proj\.qzeros"),
        ("awq", "scales", lambda x: x[:, :56], r"qzeros .* \[4, 8\], but .*scales implies \[4, 7"),
        ("gptq-4", "qweight", lambda x: x.long(), "qweight .* is torch.int64, not torch.int32"),
        ("gptq-4", "g_idx", lambda x: x // 2, "g_idx .* does not put 32 inputs in each group"),
        ("ct-w8a8", "weight_scale", None, r"without .*down_proj\.weight_scale"),
        ("ct-w8a8", "weight_scale", lambda x: x[:5], "has 5 scales for 64 values"),
        ("ct-w4a16", "weight_packed", lambda x: x[:, :9], "has 9 words for 128 inputs"),
        ("ct-nvfp4", "weight_global_scale", None, "without .*weight_global_scale"),
        ("ct-mixed", "weight_zero_point", lambda x: x[:3], r"zero_point .* has shape \[3, 1\]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tensors_that_do_not_fit_together_are_named(name, part, change, message, tmp_path):
    folder, key = copy_of(name, tmp_path), f"{DOWN}.{part}"
    edit_tensors(folder, lambda state: {key: change and change(state[key]).contiguous()})
    with pytest.raises(StartupError, match=message):
        open_checkpoint(str(folder))
