"""Precision, rules and placement."""

import codecs
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from nereid import LLM, StartupError
from nereid.devices.streamed import Cuda
from nereid.engine import loading
from nereid.engine.runners.batches import make_batch
from nereid.engine.sequence import Segment
from nereid.model.shard import Shard
from nereid.model.weights.fill import WeightBuffers
from nereid.model.weights.rules import read_rules
from nereid.ops.cpu import CpuOps
from nereid.ops.quantize import format_for, quantize
from nereid.ops.quantized import as_floats
from standins.streamed import install
from support import loading as measuring
from support.gguf_files import converted, random_blocks, write
from support.loading import load, write_rules
from support.logits import all_logits, make_engine
from support.models import SMOL, greedy, random_ids, save_tiny
from support.ranks import in_lockstep

IDS = [random_ids(21), random_ids(7, seed=1)]
SMALL = {"max_batch_size": 2, "max_prefill_tokens": 32, "prompt_bucket": 32, "context_length": 48}
SMALL |= {"max_buckets": 1, "warmup_seconds": 0, "kv_cache_tokens": 128, "speculation": "off"}
ON_HOST = {"modules": "layers.*.experts", "device": "cpu"}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    return folder, save_tiny(folder, "deepseek_v3", hidden_size=64, moe_intermediate_size=32)


def assert_logits_match(folder, model, **settings):
    actual = all_logits(make_engine(folder, **SMALL | settings).runner, IDS, [5, 1, 1])
    for ids, logits in zip(IDS, actual, strict=True):
        np.testing.assert_allclose(logits, model(torch.tensor([ids])).logits[0], atol=1e-3)


def bits(matrix):
    return matrix.format and matrix.format.bits


@pytest.mark.parametrize("kernels", ["reference", "auto"])
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_quantized_model_is_transformers_with_the_same_weights_rounded(
    mixture, precision, kernels
):
    model = type(mixture[1]).from_pretrained(mixture[0])
    for name, values in model.named_parameters():
        if values.dim() > 1 and not name.endswith(("gate.weight", "kv_b_proj.weight")):
            form = format_for(precision if "layers" in name else "int8", values.shape[-1])
            values.copy_(quantize(values.flatten(0, -2), form).dequantize().view_as(values))
    assert_logits_match(mixture[0], model, quantize=precision, kernels=kernels)


def test_the_first_rule_that_sets_a_precision_wins(tmp_path):
    save_tiny(tmp_path, "gpt2", hidden_size=64, num_hidden_layers=12)
    rules = write_rules(
        tmp_path,
        {"modules": "transformer.h.*.mlp", "layers": [1, "3-4, 11"], "precision": "full"},
        {"modules": ["c_fc", "lm_head"], "precision": "int4"},
    )
    network = load(tmp_path, rules=rules, quantize="int8").network
    mlps = [layer.blocks[1].sublayer for layer in network.layers]
    assert [n for n, each in enumerate(mlps) if not bits(each.mlp_in)] == [1, 3, 4, 11]
    first = mlps[0]
    matrices = [first.mlp_in, first.mlp_out, network.embedding, network.head, network.positions]
    assert list(map(bits, matrices)) == [4, 8, 8, 4, None]
    tied = load(tmp_path, quantize="int4").network
    assert tied.head is tied.embedding


def test_a_quantized_file_is_rounded_again_only_by_a_rule(tmp_path, caplog):
    metadata, tensors = converted(tmp_path, save_tiny(tmp_path, hidden_size=64).config)
    for layer in range(2):
        tensors[f"blk.{layer}.attn_output.weight"] = random_blocks("Q5_0", (64, 64))
    rules = write_rules(tmp_path, {"modules": "o_proj", "layers": 1, "precision": "int4"})
    path = write(tmp_path / "m.gguf", metadata, tensors)
    layers = load(path, quantize="int8", rules=rules).network.layers
    assert [bits(layer.blocks[0].sublayer.attention_out) for layer in layers] == [5, 4]
    assert "--quantize int8 does not apply to 1 of 10 matrices" in caplog.text


def test_fp8_needs_a_device_that_has_it(tiny, monkeypatch, tmp_path):
    install(monkeypatch, "cuda")
    for device in ("cpu", "cuda"):
        with pytest.raises(StartupError, match=r"--quantize: fp8 needs .* sm_89"):
            load(tiny[0], quantize="fp8", device=device)
    Cuda.module().get_device_capability = lambda: (8, 9)
    settings = {"quantize": "fp8", "kernels": "reference"}
    assert load(tiny[0], **settings).network.head.format.is_float
    with pytest.raises(StartupError, match="rule 1: fp8 is only for the main device"):
        load(tiny[0], rules=write_rules(tmp_path, {"modules": "mlp", "device": "cpu"}), **settings)
    for precision in ("fp8", None):
        with pytest.raises(StartupError, match="--int8-activations needs integer weights"):
            load(tiny[0], int8_activations=True, quantize=precision, kernels="reference")


@pytest.mark.parametrize("kernels", ["reference", "auto"])
def test_the_pool_is_sized_beside_the_true_bytes_on_the_main_device(tmp_path, monkeypatch, kernels):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 336}
    save_tiny(tmp_path, "mixtral", num_local_experts=16, **sizes)
    told = []
    monkeypatch.setattr(loading, "pool_size", lambda *arguments: told.append(arguments[3]))
    settings = {"quantize": "int4", "kernels": kernels}
    buffers = load(tmp_path, device="cpu", **settings)._buffers
    assert told == [sum(t.nbytes for t in [*buffers.buffers(), *buffers._constants.values()])]
    install(monkeypatch, "cuda")
    load(tmp_path, **settings)
    load(tmp_path, rules=write_rules(tmp_path, ON_HOST), **settings)
    assert told[1] - told[2] == 2 * 16 * 3 * 64 * 128 * 4.5 / 8


@pytest.mark.parametrize("kernels", ["reference", "auto"])
def test_the_size_counts_every_experts_bias(tmp_path, monkeypatch, kernels):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "vocab_size": 336}
    save_tiny(tmp_path, "gpt_oss", num_local_experts=16, **sizes)
    told = []
    monkeypatch.setattr(loading, "pool_size", lambda *arguments: told.append(arguments[3]))
    buffers = load(tmp_path, device="cpu", dtype="bfloat16", kernels=kernels)._buffers
    biases = [matrix.bias for copies in buffers._copies.values() for matrix in copies.values()]
    held = [*buffers.buffers(), *buffers._constants.values(), *biases]
    assert told == [sum(tensor.nbytes for tensor in held if tensor is not None)]


def test_a_bad_tensor_is_named_before_any_matrix_is_placed(tmp_path, monkeypatch):
    save_tiny(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file(tensors | {"model.norm.weight": torch.ones(3)}, tmp_path / "model.safetensors")
    monkeypatch.setattr(WeightBuffers, "matrix", None)
    with pytest.raises(StartupError, match=r"model\.norm\.weight in model\.safetensors has shape"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("rule", "settings"),
    [
        (ON_HOST, {}),
        ({"modules": "*", "device": "cpu"}, {}),
        ({"modules": "*", "prefill_device": "cuda:1", "decode_device": "cpu"}, {}),
        (ON_HOST, {"shapes": "dynamic"}),
    ],
)
def test_placed_matrices_give_transformers_logits(mixture, tmp_path, monkeypatch, rule, settings):
    vendor = install(monkeypatch, "cuda", count=2)
    assert_logits_match(*mixture, rules=write_rules(tmp_path, rule), **settings)
    assert (vendor.current, bool(vendor.replays)) == (0, not settings)


@pytest.mark.parametrize("family", ["llama", "glm4_moe", "ministral3"])
def test_a_rule_may_name_one_part_of_a_stacked_matrix(family, tmp_path, monkeypatch):
    model = save_tiny(tmp_path, family)
    for name, values in model.named_parameters():
        if name.endswith("k_proj.weight"):
            values.copy_(as_floats(quantize(values, format_for("int8", values.shape[1]))))
    rounded = {"modules": "k_proj", "precision": "int8"}
    assert_logits_match(tmp_path, model, rules=write_rules(tmp_path, rounded))
    install(monkeypatch, "cuda")
    rules = write_rules(tmp_path, rounded, {"modules": "q_proj", "device": "cpu"})
    assert_logits_match(tmp_path, model, rules=rules)


def test_experts_run_on_the_cpu_kernels_only_in_their_phase(tmp_path, monkeypatch):
    model, rows, usual = save_tiny(tmp_path, "mixtral"), [], CpuOps.experts
    install(monkeypatch, "cuda")
    monkeypatch.setattr(CpuOps, "experts", lambda *a: rows.append(len(a[1])) or usual(*a))
    rule = {"modules": "layers.*.experts", "prefill_device": "main", "decode_device": "cpu"}
    llm = LLM(str(tmp_path), rules=write_rules(tmp_path, rule), **SMALL)
    llm.generate(IDS[1], max_tokens=4)
    rows.clear()
    assert llm.generate(IDS[0], max_tokens=4).token_ids == greedy(model, IDS[0], 4)
    assert len(rows) == 2 * 3
    assert max(rows) <= 2


def test_compiled_layers_step_out_for_what_is_placed(tiny, tmp_path, monkeypatch):
    install(monkeypatch, "cuda")
    monkeypatch.setattr(Cuda, "compile_backend", "eager")
    rules = write_rules(tmp_path, {"modules": "down_proj", "device": "cpu"})
    llm = LLM(str(tiny[0]), rules=rules, graphs="compile", **SMALL)
    assert llm.generate(IDS[1], max_tokens=3).token_ids == greedy(tiny[1], IDS[1], 3)
    torch._dynamo.reset()


def test_another_architecture_is_placed_too(tmp_path, monkeypatch):
    model = save_tiny(tmp_path, "opt", word_embed_proj_dim=48, ffn_dim=64)
    install(monkeypatch, "cuda")
    rules = write_rules(tmp_path, {"modules": ["fc1", "embed_tokens"], "device": "cpu"})
    assert_logits_match(tmp_path, model, rules=rules)


def test_each_rank_places_its_own_share(mixture, tmp_path, monkeypatch):
    install(monkeypatch, "cuda")
    rules = write_rules(tmp_path, ON_HOST, {"modules": ["o_proj", "lm_head"], "device": "cpu"})
    settings = {"rules": rules, "shapes": "dynamic", "kernels": "reference", "tensor_parallel": 2}
    adders = {}
    shards = [Shard(rank, 2, lambda *a, rank=rank: adders[rank](*a)) for rank in range(2)]
    networks = [load(mixture[0], shard, **settings).network for shard in shards]

    def run(rank, add_up):
        adders[rank], network = add_up, networks[rank]
        batch = make_batch([Segment([0, 1], 0, [0] * 21 if rank else IDS[0], 21)], "cpu")
        return network.logits(network.forward(batch, network.make_cache(2))[0])

    expected = mixture[1](torch.tensor(IDS[:1])).logits[0]
    torch.testing.assert_close(in_lockstep(run, 2)[0], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"modules": ["mlp", "expert"], "device": "cpu"}, r'"expert" matches nothing; .*\.\*\.mlp'),
        (ON_HOST | {"layers": "2-9"}, "matches nothing in its layers"),
        (ON_HOST | {"layers": "3-1"}, 'layers has "3-1"'),
        (ON_HOST | {"precison": "int8"}, "unknown field `precison`"),
        (ON_HOST | {"precision": "int3"}, "int3"),
        (ON_HOST | {"device": "cuda:1"}, "'cuda:1' is not available: 1 of that kind"),
        (ON_HOST | {"device": "hpu"}, "'hpu' is not available: the model is on cuda"),
        (ON_HOST | {"decode_device": "cpu"}, "either a device, or both"),
        ({"modules": "mlp"}, "neither a precision nor a device"),
        ({"modules": "gate", "precision": "int8"}, "no effect"),
        ({"modules": "up_proj", "precision": "int8"}, r"gate_proj, .*up_proj are one matrix"),
        ({"modules": "experts.down_proj", "device": "cpu"}, "must be on the same device"),
    ],
)
def test_a_bad_rule_is_named(mixture, tmp_path, monkeypatch, rule, message):
    install(monkeypatch, "cuda")
    with pytest.raises(StartupError, match=rf"^--rules .*rules\.toml, rule 1: .*{message}"):
        load(mixture[0], rules=write_rules(tmp_path, rule))


def test_a_file_of_rules_reads_the_same_however_it_was_saved(tmp_path):
    expected, path = read_rules(write_rules(tmp_path, ON_HOST)), tmp_path / "rules.toml"
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_rules(str(path)) == expected
    for text in (b"", b"[rule]", b"[[rules]]", b"[[rule]]\nmodules = mlp", "a".encode("utf-16")):
        path.write_bytes(text)
        with pytest.raises(StartupError, match=r"^--rules .*rules\.toml: "):
            read_rules(str(path))
    with pytest.raises(StartupError, match=r"absent\.toml: No such file"):
        read_rules(str(tmp_path / "absent.toml"))


def test_loading_peaks_near_the_final_size():
    command = [sys.executable, "-P", measuring.__file__, SMOL]
    common = {"threads": 1, "check_kernels": False}  # whose scratch does not grow with the weights
    children = [
        subprocess.Popen([*command, json.dumps(common | settings)], stdout=subprocess.PIPE)
        for settings in [{}, {"quantize": "int8", "weight_cache": "off"}]
    ]
    for child, size in zip(children, (2, 1), strict=True):
        measured = json.loads(child.communicate()[0])
        assert measured["final"] == pytest.approx(size * 134.5e6, rel=0.02)
        assert measured["final"] < measured["peak"] < 1.3 * measured["final"]
