"""The real models that tests use, and tiny random ones."""

import copy
import json
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, processors

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"

PASSAGE = (
    "The lighthouse stood on a shelf of black rock at the mouth of the estuary. Every evening its "
    "keeper climbed the stairs, cleaned the salt from the glass, and wrote the weather in a book "
    "that nobody read. In the winter of the great storm the supply boat did not come for five "
    "weeks, and he learned to bake bread from seed potatoes and to mend the pump with wire. When "
    "the inspector finally arrived, he found the lamp burning, the brass polished, and the keeper "
    "teaching a cormorant to count. The report mentions only that the oil had been used sparingly."
)

# Like Llama 2's and Mistral's: it writes the BOS itself, and drops what earlier replies thought.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}"
    "[{{ m.role }}] {{ m.content[:6] if m.role == 'assistant' else m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


def user(text):
    return [{"role": "user", "content": text}]


def sentencepiece_style_tokenizer():
    """Adds a BOS, marks spaces with a leading ▁, and spells unknown characters as bytes."""
    letters = list("▁abcdefghijklmnopqrstuvwxyz.,")
    merges = [("▁", letter) for letter in "abcdefghijklmnopqrstuvwxyz"]
    merges += [("t", "h"), ("h", "e"), ("▁t", "he"), ("i", "n"), ("e", "r"), ("▁", "▁")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *letters]
    pieces += [left + right for left, right in merges]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template=TEMPLATE,
    )


GEMMA = {"head_dim": 16, "sliding_window": 20, "query_pre_attn_scalar": 24}
GEMMA3 = GEMMA | {"num_hidden_layers": 3, "sliding_window_pattern": 2}
EXPERTS = {"moe_intermediate_size": 20, "num_experts_per_tok": 3}
DEEPSEEK = EXPERTS | {"n_routed_experts": 12, "first_k_dense_replace": 1, "num_key_value_heads": 4}
DEEPSEEK |= {"kv_lora_rank": 24, "q_lora_rank": 20, "v_head_dim": 10}
DEEPSEEK |= {"qk_nope_head_dim": 14, "qk_rope_head_dim": 8}
QWEN_HYBRID = {"num_hidden_layers": 3, "head_dim": 16, "linear_key_head_dim": 12}
QWEN_HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_value_head_dim": 36}
QWEN_HYBRID |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
QWEN_EXPERTS = QWEN_HYBRID | EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 28}
QWEN_VL = {"num_hidden_layers": 3, "head_dim": 16}
GEMMA4 = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 20}
GEMMA4 |= {"layer_types": [f"{kind}_attention" for kind in ["sliding"] * 2 + ["full"]] * 2}
GEMMA4 |= {"num_hidden_layers": 6, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4 |= {"vocab_size_per_layer_input": 323, "hidden_size_per_layer_input": 12}
GRANITE = {"num_hidden_layers": 3, "layer_types": QWEN_HYBRID["layer_types"]}
GRANITE |= {"mamba_n_heads": 8, "mamba_d_state": 10, "mamba_chunk_size": 16}
GRANITE |= {"num_local_experts": 4, "shared_intermediate_size": 28, "intermediate_size": 20}
GRANITE |= {"embedding_multiplier": 3.0, "residual_multiplier": 0.4}
GRANITE |= {"attention_multiplier": 0.2, "logits_scaling": 0.8}
NEMOTRON = EXPERTS | {"hybrid_override_pattern": "ME*M-", "num_hidden_layers": 5, "head_dim": 16}
NEMOTRON |= {"mamba_num_heads": 6, "mamba_head_dim": 10, "n_groups": 3, "ssm_state_size": 12}
NEMOTRON |= {"chunk_size": 16, "moe_shared_expert_intermediate_size": 28}
LFM2 = {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 20}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0}
YARN |= {"original_max_position_embeddings": 32}
MINISTRAL3 = {"head_dim": 16, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.4}}
# The text model inside each wrapper.
WRAPPED = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "idefics3": "llama",
    "smolvlm": "llama",
    "mistral3": "ministral3",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
# Caps are low, so that they show.
TINY = {
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA3,
    "gemma4_text": GEMMA4 | {"final_logit_softcapping": 6.0},
    "qwen3_next": QWEN_EXPERTS,
    "qwen3_5_text": QWEN_HYBRID,
    "qwen3_5_moe_text": QWEN_EXPERTS,
    "gpt_oss": {"head_dim": 16, "sliding_window": 20, "num_local_experts": 6, "swiglu_limit": 1.5}
    | {"intermediate_size": 20, "rope_parameters": YARN | {"truncate": False}},
    "lfm2": LFM2,
    "granitemoehybrid": GRANITE,
    "nemotron_h": NEMOTRON,
    "glm4_moe": EXPERTS | {"n_routed_experts": 8, "head_dim": 16, "attention_bias": True},
    "ministral3": MINISTRAL3,
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": EXPERTS | {"num_experts": 8},
    "qwen3_vl_text": QWEN_VL,
    "qwen3_vl_moe_text": QWEN_VL | EXPERTS | {"num_experts": 4},
    "deepseek_v2": DEEPSEEK,
    "deepseek_v3": DEEPSEEK | {"n_group": 4, "topk_group": 2},
}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
QWEN_VISION |= {"out_hidden_size": 48, "patch_size": 2, "num_position_embeddings": 4}
TOWERS = {
    "gemma3": {"vision_config": VISION, "mm_tokens_per_image": 4},
    "gemma4": {"vision_config": VISION | {"num_key_value_heads": 1, "position_embedding_size": 4}},
    "mistral3": {"vision_config": VISION | {"model_type": "pixtral"}, "image_token_index": 400},
    "idefics3": {"vision_config": VISION, "scale_factor": 2, "pad_token_id": 0},
    "smolvlm": {"vision_config": VISION, "scale_factor": 2, "pad_token_id": 0},
    "qwen3_vl": {"vision_config": QWEN_VISION},
    "qwen3_vl_moe": {"vision_config": QWEN_VISION},
    "qwen3_5": {"vision_config": QWEN_VISION},
    "qwen3_5_moe": {"vision_config": QWEN_VISION},
}


def save_tiny(folder, family="llama", generation=None, shard="1GB", published=True, **overrides):
    """Saves a random checkpoint, and returns transformers' model of it.

    Unless `published`, the tensors are named and fused as they are in transformers' modules.
    """
    sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {
        "vocab_size": 323,
        "max_position_embeddings": 256,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    if family not in ("gpt2", "bloom"):
        sizes |= {"num_key_value_heads": 2, "intermediate_size": 72}
    text_type = overrides.pop("text_type", WRAPPED.get(family, family))
    wrapper = overrides.pop("wrapper", {})
    sizes = copy.deepcopy(sizes | TINY.get(text_type, {}) | overrides)
    kind = transformers.AutoModelForCausalLM
    if family in WRAPPED:
        tied = sizes.get("tie_word_embeddings", family.startswith("gemma"))
        sizes = {"text_config": sizes | {"model_type": text_type}, "tie_word_embeddings": tied}
        sizes |= copy.deepcopy(TOWERS[family] | wrapper)
        kind = transformers.AutoModelForImageTextToText
    config = transformers.AutoConfig.for_model(family, **sizes)
    torch.manual_seed(0)
    model = kind.from_config(config, attn_implementation="eager").eval()
    # transformers' own start has zero biases, unit gains and flat attention, which hide faults.
    for parameter in model.parameters():
        parameter.data.normal_(*((0.7, 0.3) if parameter.dim() == 1 else (0, 0.2)))
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.3)
        elif name.endswith("layer_scalar"):
            buffer.normal_(0.8, 0.1)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # slow decay, so that a state remembers its first tokens
            parameter.data.uniform_(-6, 0)
    model.save_pretrained(folder, max_shard_size=shard, save_original_format=published)
    sentencepiece_style_tokenizer().save_pretrained(folder)
    if generation:
        edit_json(folder / "generation_config.json", **generation)
    return model


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def random_ids(count, seed=0):
    return random.Random(seed).choices(range(3, 320), k=count)


def greedy(model, ids, max_tokens, **options):
    """transformers' own continuation."""
    prompt = torch.tensor([ids])
    made = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=max_tokens, **options
    )
    return made[0, len(ids) :].tolist()
