"""Each published layout, with random weights, against a plain statement of what it computes.

Equal replies prove nothing about a drafter, so these look at the drafts themselves.
"""

import json
from functools import partial

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from transformers.models.llama import modeling_llama

from nereid import LLM, StartupError
from support.drafts import check_confidences, record_drafts
from support.models import random_ids, save_tiny

H, V, SHORT = 48, 323, 100
LAYER = {"hidden_size": H, "intermediate_size": 40, "num_attention_heads": 4, "vocab_size": V}
LAYER |= {"num_key_value_heads": 2, "num_hidden_layers": 1, "rope_theta": 500.0, "head_dim": 8}
KEPT = torch.arange(SHORT) * 3 + 1


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    return folder, save_tiny(folder, num_hidden_layers=8)


def random(*shape):
    return torch.randn(shape) * 0.2 + (len(shape) == 1) * 0.5


def linear(name, outputs, inputs, biased=True):
    bias = {f"{name}.bias": random(outputs)} if biased else {}
    return {f"{name}.weight": random(outputs, inputs)} | bias


def apply(tensors, name, x):
    return F.linear(x, tensors[f"{name}.weight"], tensors.get(f"{name}.bias"))


def widen(logits):
    return torch.full([V], -torch.inf).index_copy(0, KEPT, logits)


def medusa(model, variant):
    is_vllm, tensors = variant.startswith("vllm"), {}
    block = "blocks.{}.layers.{}" if is_vllm else "{}.{}.linear"
    head = {"heads": "{}.2", "whole": "{}.2", "vllm": "lm_heads.{}", "vllm shared": "lm_heads.0"}
    for h in range(3):
        for i in range(2):
            tensors |= linear(block.format(h, i), H, H, biased=not is_vllm)
        if variant in head:
            tensors |= linear(head[variant].format(h), SHORT if variant == "vllm" else V, H, False)

    def logits(states, tokens, path):
        x = states[-1][-1]
        for i in range(2):
            x = x + F.silu(apply(tensors, block.format(len(path), i), x))
        if variant == "legacy":
            return model.lm_head(x)
        row = apply(tensors, head[variant].format(len(path)), x)
        return widen(row[KEPT] if len(row) == V else row) if is_vllm else row

    if is_vllm:
        config = {"num_heads": 3, "num_hidden_layers": 2, "truncated_vocab_size": SHORT}
        config["original_lm_head"] = variant == "vllm shared"
        saved = {f"medusa_heads.{k}": v for k, v in (tensors | {"token_map": KEPT}).items()}
        return config, "model.safetensors", saved, logits
    config = {"medusa_num_heads": 2, "medusa_num_layers": 2}
    if variant == "whole":
        saved = model.state_dict() | {f"medusa_head.{k}": v for k, v in tensors.items()}
        return config, "pytorch_model.bin", saved, logits
    return (
        config,
        f"medusa_lm_head.{'pt' if variant == 'heads' else 'safetensors'}",
        tensors,
        logits,
    )


def redrafter(model, variant):
    rnn = variant == "rnn"
    size = 2 * H if rnn else 30
    tensors = linear("lm_head.0.linear", size, size) | linear("lm_head.1", V, size, False)
    if rnn:
        tensors |= linear("rnn_u", H, H) | linear("rnn_w", H, H, False)
    else:
        tensors |= linear("input_proj", size, 2 * H)

    def logits(states, tokens, path):
        s = torch.zeros(H)
        for e in model.model.embed_tokens.weight[[tokens[-1], *path]]:
            s = F.silu(apply(tensors, "rnn_w", e) + apply(tensors, "rnn_u", s)) if rnn else s + e
        x = torch.cat([states[-1][-1], s])
        x = x if rnn else apply(tensors, "input_proj", x)
        return apply(tensors, "lm_head.1", x + F.silu(apply(tensors, "lm_head.0.linear", x)))

    config = {"model_type": "recurrent_drafting_drafter", "vocab_size": V, "hidden_size": H}
    config |= {"exit_dim": size, "num_draft_layers": 1, "num_lookback_tokens": 1, "rnn": rnn}
    return config, "model.safetensors", tensors, logits


def eagle(model, variant):
    third, config = (
        variant != "first",
        transformers.LlamaConfig(**LAYER, attn_implementation="eager"),
    )
    layer, rope = (
        modeling_llama.LlamaDecoderLayer(config, 0),
        modeling_llama.LlamaRotaryEmbedding(config),
    )
    own = torch.nn.Module()
    if third:
        for name, width in [("q_proj", 32), ("k_proj", 16), ("v_proj", 16)]:
            setattr(layer.self_attn, name, torch.nn.Linear(2 * H, width, bias=False))
        layer.hidden_norm, own.norm = (modeling_llama.LlamaRMSNorm(H) for _ in range(2))
        own.fc = torch.nn.Linear(3 * H, H, bias=False)
        own.lm_head = torch.nn.Linear(H, SHORT, bias=False)
    else:
        layer.input_layernorm = torch.nn.Identity()
        own.fc, own.embed_tokens = torch.nn.Linear(2 * H, H), torch.nn.Embedding(V, H)
    if variant in ("third", "specforge"):
        own.midlayer = layer
    else:
        own.layers = torch.nn.ModuleList([layer])
    for parameter in own.parameters():
        parameter.data = random(*parameter.shape)
    taps = {"speculators": [0, 3, 6], "specforge": [1, 3, 7]}.get(variant, [2, 4, 5])

    def logits(states, tokens, path):
        features = own.fc(torch.cat([states[i] for i in taps], 1)) if third else states[-1]
        for depth in range(len(path) + 1):
            ids = torch.tensor(tokens[1:] + path[:depth])
            if third:
                normed = layer.hidden_norm(features)
                x = torch.cat([layer.input_layernorm(model.model.embed_tokens(ids)), normed], 1)
                hidden = normed if variant == "speculators" else features
            else:
                hidden = x = own.fc(torch.cat([own.embed_tokens(ids), features], 1))
            mask = torch.full((1, 1, len(x), len(x)), -torch.inf).triu(1)
            angles = rope(x, torch.arange(len(x))[None])
            hidden = hidden + layer.self_attn(x[None], angles, mask)[0][0]
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
            features = torch.cat([features, hidden[-1:]])
        return widen(own.lm_head(own.norm(features[-1]))) if third else model.lm_head(features[-1])

    if not third:
        return LAYER, "pytorch_model.bin", own.state_dict(), logits
    maps = {"d2t": KEPT - torch.arange(SHORT), "t2d": torch.isin(torch.arange(V), KEPT)}
    values = LAYER
    if variant == "speculators":
        values = {"speculators_model_type": "eagle3", "transformer_layer_config": LAYER}
        values |= {"eagle_aux_hidden_state_layer_ids": taps, "norm_before_residual": True}
    if variant == "specforge":  # which names the layers whose outputs it reads
        values = LAYER | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 6]}}
    return (
        values | {"draft_vocab_size": SHORT},
        "model.safetensors",
        own.state_dict() | maps,
        logits,
    )


def save(folder, config, name, tensors):
    (folder / "config.json").write_text(json.dumps(config))
    (safetensors.torch.save_file if "safetensors" in name else torch.save)(tensors, folder / name)


def check_drafts(llm, model, logits):
    """Every node of every draft, for two requests in one batch."""
    seen = record_drafts(llm)
    llm.generate_many(
        [random_ids(30), random_ids(7, 1)], max_tokens=7, ignore_eos=True, draft_length=40
    )
    longest = 0
    for tokens, tree in seen:
        hidden = model(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        logits_after = partial(logits, [layer[0] for layer in hidden], tokens)
        longest = max(longest, check_confidences(tree, logits_after, abs=2e-3))
    assert longest >= 3


@pytest.mark.parametrize(
    ("kind", "variant"),
    [
        *((medusa, v) for v in ("heads", "legacy", "whole", "vllm", "vllm shared")),
        *((redrafter, v) for v in ("rnn", "sum")),
        *((eagle, v) for v in ("first", "third", "speculators", "specforge")),
    ],
)
def test_the_drafts_are_those_of_the_published_network(tmp_path, target, kind, variant):
    torch.manual_seed(1)
    *files, logits = kind(target[1], variant)
    save(tmp_path, *files)
    kernels = "reference" if variant in ("legacy", "sum", "third") else "auto"
    settings = {"speculation": kind.__name__, "draft_model": str(tmp_path), "kernels": kernels}
    llm = LLM(str(target[0]), kv_cache_tokens=512, max_prefill_tokens=12, **settings)
    check_drafts(llm, target[1], logits)


def test_the_drafts_of_a_small_model_are_its_own_greedy_tokens(tmp_path, target):
    small = save_tiny(tmp_path, num_hidden_layers=7)
    llm = LLM(str(target[0]), kv_cache_tokens=512, speculation="draft", draft_model=str(tmp_path))

    def logits(states, tokens, path):
        return small(torch.tensor([tokens + path])).logits[0, -1]

    check_drafts(llm, target[1], logits)


@pytest.mark.parametrize(
    ("kind", "variant", "config", "tensors", "message"),
    [
        (medusa, "heads", {}, {"1.1.linear.bias": None}, "no tensor 1.1.linear.bias"),
        (medusa, "heads", {}, {"0.2.weight": random(9, H)}, r"0.2.weight .* shape \[9, 48\]"),
        (medusa, "vllm", {}, {"medusa_heads.token_map": KEPT * 9}, "token_map names a token"),
        (redrafter, "rnn", {"rnn": False}, {}, "holds rnn_u.bias"),
        (redrafter, "rnn", {"vocab_size": 32000}, {}, "vocab_size 32000, and this one has 323"),
        (eagle, "first", {"hidden_size": 64}, {}, "hidden_size 64, and this one has 48"),
        (eagle, "first", {}, {"norm.weight": random(H)}, "holds norm.weight"),
        (eagle, "speculators", {"fc_norm": True}, {}, "fc_norm is not supported"),
        (eagle, "third", {"eagle_aux_hidden_state_layer_ids": [1, 2, 8]}, {}, "reads layers"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_by_name(
    tmp_path, target, kind, variant, config, tensors, message
):
    good_config, name, good_tensors, _ = kind(target[1], variant)
    kept = {key: value for key, value in (good_tensors | tensors).items() if value is not None}
    save(tmp_path, good_config | config, name, kept)
    with pytest.raises(StartupError, match=f"cannot load draft model .*{message}"):
        LLM(str(target[0]), draft_model=str(tmp_path))


def test_the_wrong_kind_of_drafter_is_refused(tmp_path, target, smol_tokenizer):
    with pytest.raises(StartupError, match="eagle needs a --draft-model"):
        LLM(str(target[0]), speculation="eagle")
    save_tiny(tmp_path)
    with pytest.raises(StartupError, match="it is for --speculation draft, not medusa"):
        LLM(str(target[0]), speculation="medusa", draft_model=str(tmp_path))
    smol_tokenizer.save_pretrained(tmp_path)
    with pytest.raises(StartupError, match="its vocabulary is not the model's"):
        LLM(str(target[0]), draft_model=str(tmp_path))
