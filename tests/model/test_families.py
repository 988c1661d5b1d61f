"""Logits against transformers, through the paged, chunked and batched path."""

import functools
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from nereid import LLM, StartupError
from nereid.devices.cpu import Cpu
from nereid.engine.memory import PoolSize
from nereid.engine.runners.batches import make_batch
from nereid.engine.runners.factory import make_runner
from nereid.engine.sequence import Segment
from nereid.model.checkpoint import open_checkpoint
from nereid.model.shard import Shard
from nereid.model.weights.stored import StoredTensor, Weights
from nereid.ops.quantize import quantize
from nereid.ops.quantized import Format, Quantized
from nereid.ops.reference import ReferenceOps
from nereid.ops.state_slots import NO_SLOT, ZERO_STATE
from nereid.ops.static import StaticOps
from nereid.settings import Settings
from nereid.training.distil import STUDENTS, distil
from support.logits import all_logits, load_decoder, make_engine
from support.models import DISTILGPT2, edit_json, greedy, random_ids, save_tiny
from support.ranks import in_lockstep


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


ORIGINAL = {"original_max_position_embeddings": 128}
WINDOWS = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
YARN = rope("yarn", factor=4.0, mscale=1.0, mscale_all_dim=0.7, original_max_position_embeddings=64)
TWO_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
GROUPS = {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2}
GEMMA4_EXPERTS |= {"moe_intermediate_size": 20, "hidden_size_per_layer_input": 0}
GEMMA4_EXPERTS |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "head_dim": 20}
GEMMA4_EXPERTS |= {"num_kv_shared_layers": 0}
FAMILIES = {
    "llama": ("llama", {}),
    "llama, tied and biased": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "head_dim": 20},
    ),
    "llama, sharded": ("llama", {"shard": "40KB"}),
    "linear rope": ("llama", rope("linear", factor=4.0)),
    "llama3 rope": (
        "llama",
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL),
    ),
    "yarn rope": ("llama", rope("yarn", factor=2.0, **ORIGINAL)),
    "dynamic rope": ("llama", rope("dynamic", factor=2.0)),
    "longrope": (
        "llama",
        rope("longrope", factor=2.0, short_factor=[1.5] * 6, long_factor=[3.0] * 6, **ORIGINAL),
    ),
    "mistral": ("mistral", {"sliding_window": 17}),
    "mistral, no window": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {}),
    "qwen2, windows": ("qwen2", WINDOWS),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3, windows": ("qwen3", {"head_dim": 16, "attention_bias": True, **WINDOWS}),
    "gpt2": ("gpt2", {}),
    "gpt2, scaled by layer": (
        "gpt2",
        {"scale_attn_by_inverse_layer_idx": True, "activation_function": "gelu", "n_inner": 50},
    ),
    "bloom": ("bloom", {"num_attention_heads": 6}),
    "gemma2": ("gemma2", {}),
    "gemma3": ("gemma3_text", {"rope_parameters": TWO_ROPES, "final_logit_softcapping": 4.0}),
    "gemma3, multimodal": ("gemma3", {"rope_parameters": TWO_ROPES}),
    "gemma3, as modules": ("gemma3", {"published": False, "tie_word_embeddings": False}),
    "mixtral": ("mixtral", {"sliding_window": 17}),
    "mixtral, fused": ("mixtral", {"published": False}),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [1], **WINDOWS}),
    "qwen3_moe, fused": ("qwen3_moe", {"published": False, "decoder_sparse_step": 2}),
    "deepseek_v2": (
        "deepseek_v2",
        {"routed_scaling_factor": 3.0, "mlp_bias": True, "rms_norm_eps": 0.01, **GROUPS, **YARN},
    ),
    "deepseek_v2, lite": ("deepseek_v2", {"q_lora_rank": None}),
    "deepseek_v3": ("deepseek_v3", {"attention_bias": True, **YARN}),
    "deepseek_v3, fused": (
        "deepseek_v3",
        {"published": False, "rope_interleave": False, "norm_topk_prob": False},
    ),
    "qwen3_5": ("qwen3_5_text", {}),
    "qwen3_5, multimodal": ("qwen3_5", {"attention_bias": True, "tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {}),
    "qwen3_5_moe, multimodal": ("qwen3_5_moe", {"published": False}),
    "qwen3_next": ("qwen3_next", {"norm_topk_prob": False, "mlp_only_layers": [1]}),
    "qwen3_next, yarn": ("qwen3_next", rope("yarn", factor=2.0, **ORIGINAL)),
    "gemma4": ("gemma4_text", {}),
    "gemma4, experts": ("gemma4_text", GEMMA4_EXPERTS),
    "gemma4, multimodal": ("gemma4", {"use_bidirectional_attention": "vision"}),
    "gpt_oss": ("gpt_oss", {}),
    "lfm2": ("lfm2", {}),
    "lfm2, biased": ("lfm2", {"conv_bias": True, "block_auto_adjust_ff_dim": False}),
    "granite": ("granitemoehybrid", {}),
    "granite, fused": ("granitemoehybrid", {"published": False, "mamba_n_groups": 2}),
    "granite, dense": (
        "granitemoehybrid",
        {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_proj_bias": True},
    ),
    "granite, no attention": (
        "granitemoehybrid",
        {"layer_types": ["linear_attention"] * 3, "use_cache": False},
    ),
    "nemotron_h": ("nemotron_h", {"routed_scaling_factor": 2.5}),
    "nemotron_h, latent": (
        "nemotron_h",
        {"published": False, "moe_latent_size": 24, "mlp_bias": True, "use_bias": True},
    ),
    "glm4_moe": ("glm4_moe", {"use_qk_norm": True, "routed_scaling_factor": 2.5}),
    "glm4_moe, fused": ("glm4_moe", {"published": False, "n_group": 2, "topk_group": 1}),
    "ministral3": ("ministral3", {}),
    "mistral3": ("mistral3", {}),
    "mistral3, of mistral": ("mistral3", {"text_type": "mistral", "published": False}),
}
UNLIKE_LLAMA = ["bloom", "gemma2", "gemma3", "mixtral", "qwen3_moe", "deepseek_v2", "deepseek_v3"]
UNLIKE_LLAMA += ["qwen3_5", "qwen3_next", "gemma4", "gemma4, experts", "gpt_oss", "lfm2, biased"]
UNLIKE_LLAMA += ["granite", "nemotron_h, latent", "glm4_moe", "ministral3"]
CPU = torch.device("cpu")
SEQUENCES = [random_ids(length, seed=length) for length in (100, 33, 16, 1)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder, and transformers' model, for a name in FAMILIES."""

    @functools.cache
    def save(name):
        folder, (family, overrides) = tmp_path_factory.mktemp("family"), FAMILIES[name]
        return folder, save_tiny(folder, family, **overrides)

    return save


def load(folder, ops, *shard):
    checkpoint = open_checkpoint(str(folder))
    return load_decoder(checkpoint.spec, checkpoint.weights, ops, *shard)


def prompt_logits(folder, ids, *shard):
    decoder = load(folder, ReferenceOps(CPU, torch.float32), *shard)
    first, *more = ([page] for page in range(len(decoder.spec.cache.tables)))
    slots = [ZERO_STATE] + [NO_SLOT] * (2 * len(ids) - 1)
    batch = make_batch([Segment(first, 0, ids, len(ids), more_pages=more, state_slots=slots)], CPU)
    return decoder.logits(decoder.forward(batch, decoder.make_cache(1 + len(more), 1))[0])


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match_transformers(name, saved):
    folder, model = saved(name)
    expected = [model(torch.tensor([ids])).logits[0].numpy() for ids in SEQUENCES]
    for how in ({"kernels": "reference"}, {}, {"shapes": "static", "warmup_seconds": 0}):
        runner = make_engine(folder, kv_cache_tokens=512, threads=1, **how).runner
        actual = all_logits(runner, SEQUENCES, chunks=[7, 1, 30])
        np.testing.assert_allclose(np.concatenate(actual), np.concatenate(expected), atol=2e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["mistral", "qwen3", "gpt2", *UNLIKE_LLAMA])
def test_logits_have_the_same_bits_however_they_are_batched(name, dtype, kernels, saved):
    def logits(sequences, chunks, threads):
        engine = make_engine(
            saved(name)[0], dtype=dtype, kernels=kernels, threads=threads, kv_cache_tokens=512
        )
        return all_logits(engine.runner, sequences, chunks)[0]

    expected = logits(SEQUENCES[:1], [1], threads=1)
    assert np.isfinite(expected).all()
    assert np.array_equal(logits(SEQUENCES, [100], threads=2), expected)
    assert np.array_equal(logits(SEQUENCES, [7, 1, 30, 2], threads=3), expected)


@pytest.mark.parametrize(
    "name", [*UNLIKE_LLAMA, "deepseek_v2, lite", "deepseek_v3, fused", "granite, fused"]
)
def test_three_shards_add_up_to_the_model(name, saved):
    (folder, model), ids = saved(name), random_ids(16)

    def run(rank, add_up):
        return prompt_logits(folder, [0] * 16 if rank else ids, Shard(rank, 3, add_up))

    expected = model(torch.tensor([ids])).logits[0]
    torch.testing.assert_close(in_lockstep(run, 3)[0], expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", UNLIKE_LLAMA)
def test_static_steps_run_on_the_meta_device_where_no_value_can_be_read(name, saved):
    ops = StaticOps(torch.device("meta"), torch.bfloat16)
    ops.int8_kv = True
    host = Cpu(Settings(shapes="static", max_batch_size=4, max_prefill_tokens=32, max_buckets=8))
    runner = make_runner(host, load(saved(name)[0], ops), PoolSize(40, 4))
    for shape in (0, runner.shape_count - 1):
        runner.warm(shape)


def test_only_the_latent_is_cached(saved):
    decoder = load(saved("deepseek_v3")[0], ReferenceOps(CPU, torch.float32))
    assert (
        decoder.make_cache(1).tables[0].numel() / 16
        == decoder.spec.cache.token_values
        == 2 * (24 + 8)
    )


class Rounded(StoredTensor):
    def read_packed(self, *part):
        whole = quantize(self.loaded, self.format)
        return Quantized(self.format, whole.codes[part], whole.scales[part[0]])


@pytest.mark.parametrize("name", ["bloom", "deepseek_v3"])
def test_quantized_weights_stay_so_unless_they_are_transposed(name, saved):
    folder, format = saved(name)[0], Format(8, 0, scale_type="float32")
    spec, ops = open_checkpoint(str(folder)).spec, ReferenceOps(CPU, torch.float32)
    stored = [
        Rounded(Path(), key, tuple(values.shape), values, format)
        for key, values in safetensors.torch.load_file(folder / "model.safetensors").items()
    ]
    layer = load_decoder(spec, Weights(stored, spec.names.prefix), ops, Shard(1, 2)).layers[1]
    mixer, mlp = (block.sublayer for block in layer.blocks)
    matrices = [mixer.qkv, mixer.attention_out]
    if name == "deepseek_v3":
        experts, mlp = mlp.experts, mlp.shared
        matrices += [mixer.latent.down, mixer.latent.out_of, experts.mlp_in, experts.mlp_out]
    matrices += [mlp.mlp_in, mlp.mlp_out]
    assert {matrix.format for matrix in matrices} == {format}


@pytest.mark.parametrize("name", ["bloom", "gemma3, multimodal", "deepseek_v3", "nemotron_h"])
def test_drafters_are_trained_and_leave_replies_as_they_were(name, saved, tmp_path):
    (folder, model), ids = saved(name), random_ids(30)
    folders = {kind: tmp_path / kind for kind in STUDENTS}
    for own in folders.values():
        own.mkdir()
    settings = Settings(model=str(folder), kv_cache_tokens=1024)
    tried = dict(distil(settings, folders, (["the sea"], ["a boat"]), tokens=40, epochs=1))
    assert list(tried) == ["bigram", *STUDENTS]
    llm = LLM(str(folder), speculation="eagle", draft_model=str(folders["eagle3"]))
    reply = llm.generate(ids, max_tokens=12, draft_length=6)
    assert reply.token_ids == greedy(model, ids, 12)


def change_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: value.clone() for name, value in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(change(tensors), path)


def test_a_last_layer_is_ignored_only_if_it_predicts_a_later_token(tmp_path):
    model, ids = save_tiny(tmp_path, "deepseek_v3", num_hidden_layers=3), random_ids(9)
    edit_json(tmp_path / "config.json", num_hidden_layers=2)
    with pytest.raises(StartupError, match=r"holds model\.layers\.2\."):
        prompt_logits(tmp_path, ids)
    change_tensors(tmp_path, lambda old: old | {"model.layers.2.eh_proj.weight": torch.ones(1)})
    del model.model.layers[2]
    (actual,) = all_logits(make_engine(tmp_path, kv_cache_tokens=64).runner, [ids], [9])
    np.testing.assert_allclose(actual, model(torch.tensor([ids])).logits[0], atol=2e-4)


def test_gemma3_loads_with_the_names_and_config_that_google_publishes(tmp_path):
    model, ids = save_tiny(tmp_path, "gemma3", rope_parameters=TWO_ROPES), random_ids(16)
    text = model.config.text_config.to_dict()
    del text["rope_parameters"], text["layer_types"]
    text |= {"rope_theta": 5000.0, "rope_local_base_freq": 50.0, "sliding_window_pattern": 2}
    text |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    edit_json(tmp_path / "config.json", text_config=text)
    own = model.model.language_model.state_dict()
    tensors = {f"language_model.model.{name}": value for name, value in own.items()}
    change_tensors(tmp_path, lambda _: tensors | {"vision_tower.vision_model.x": torch.ones(1)})
    expected = model(torch.tensor([ids])).logits[0]
    torch.testing.assert_close(prompt_logits(tmp_path, ids), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("bloom", "apply_residual_connection_post_layernorm", True),
        ("gemma2", "use_bidirectional_attention", True),
        ("gemma2", "layer_types", ["full_attention", "chunked_attention"]),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma2", "attn_logit_softcapping", 0.0),
        ("mistral", "sliding_window", 0),
        ("llama", "is_causal", False),
        ("llama", "num_key_value_heads", 3),
        ("mixtral", "num_experts_per_tok", 5),
        ("deepseek_v2", "norm_topk_prob", True),
        ("deepseek_v2", "topk_method", "noaux_tc"),
        ("deepseek_v2", "moe_layer_freq", 2),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "n_group", 5),
        ("deepseek_v3", "num_experts_per_tok", 7),
    ],
)
def test_a_value_that_is_not_honoured_is_refused_by_name(name, key, value, saved, tmp_path):
    shutil.copytree(saved(name)[0], tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", **{key: value})
    with pytest.raises(StartupError, match=f"{key}.*(in its config|not supported)"):
        open_checkpoint(str(tmp_path))


@pytest.mark.parametrize(
    "changes",
    [
        {"layer_types": ["full_attention", "sliding_attention"], "head_dim": 12},
        {"sliding_window": 2**40, "max_position_embeddings": 10**12},
    ],
    ids=["some layers slide", "no limits"],
)
def test_mistral_is_read_as_transformers_reads_it(changes, saved, tmp_path):
    shutil.copytree(saved("mistral")[0], tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", **changes)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    runner = make_engine(tmp_path, kv_cache_tokens=512, context_length=256).runner
    (actual,) = all_logits(runner, SEQUENCES[:1], chunks=[30])
    np.testing.assert_allclose(actual, model(torch.tensor(SEQUENCES[:1])).logits[0], atol=2e-4)


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [("config.json", "dtype", "int8"), ("generation_config.json", "eos_token_id", ["</s>"])],
)
def test_a_value_of_the_wrong_kind_is_named(file, key, value, saved, tmp_path):
    shutil.copytree(saved("llama")[0], tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / file, **{key: value})
    with pytest.raises(StartupError, match=key):
        open_checkpoint(str(tmp_path))


def test_float16_runs_on_the_reference_ops_and_says_so(tiny, caplog):
    folder, model = tiny
    runner = make_engine(folder, dtype="float16", kv_cache_tokens=512).runner
    (actual,) = all_logits(runner, SEQUENCES[:1], [30])
    np.testing.assert_allclose(actual, model(torch.tensor(SEQUENCES[:1])).logits[0], atol=0.1)
    assert "reference ops" in caplog.text


def test_distilgpt2_continues_as_transformers_does():
    model = transformers.AutoModelForCausalLM.from_pretrained(DISTILGPT2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILGPT2)
    prompt = "The harbour master looked at the sky and"
    expected = greedy(model, tokenizer.encode(prompt), 24)
    reply = LLM(DISTILGPT2, kv_cache_tokens=256).generate(prompt, max_tokens=24)
    assert (reply.token_ids, reply.text) == (expected, tokenizer.decode(expected))


def test_without_a_generation_config_a_chat_also_ends_at_the_tokenizers_eos(tmp_path):
    save_tiny(tmp_path, "qwen3_5", eos_token_id=7)
    assert open_checkpoint(str(tmp_path)).eos_ids == {7}
    (tmp_path / "generation_config.json").unlink()
    assert open_checkpoint(str(tmp_path)).eos_ids == {2, 7}
