"""What llama.cpp's converter makes of Qwen3.5, Gemma 4 and gpt-oss, from transformers' models."""

import re

import gguf
import torch

from support.gguf_files import KEYS, vocabulary_of

MTP_NAMES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}
# The tensors that the converter may join, by the name of the result.
JOINS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
}


def state_of(model):
    """transformers' tensors, without a head that is tied."""
    state = model.state_dict()
    if model.config.tie_word_embeddings:
        del state["lm_head.weight"]
    return state


def convert(folder, config, state):
    """The metadata and the float32 tensors."""
    name, conversion = CONVERSIONS[config.model_type]
    given = config.to_dict() | {"num_local_experts": getattr(config, "num_experts", None)}
    keys, state = conversion(config, dict(state))
    keys = {key: given.get(own) for key, own in KEYS.items()} | keys
    metadata = {f"{name}.{key}": value for key, value in keys.items()}
    metadata |= {"general.architecture": name} | vocabulary_of(folder / "tokenizer.json")
    number = next(key for key, value in gguf.MODEL_ARCH_NAMES.items() if value == name)
    names, tensors = gguf.get_tensor_name_map(number, keys["block_count"]), {}
    for key, values in state.items():
        is_renamed = key.startswith(("blk.", "rope_freqs"))
        tensors[key if is_renamed else names.get_name(key, (".weight", ".bias"))] = values.numpy()
    return metadata, tensors


def joined(tensors):
    """As the converter's --fuse-qkv and --fuse-gate-up-exps, and its joins for a delta net."""
    tensors = dict(tensors)
    for whole, parts in JOINS.items():
        for name in [name for name in tensors if f".{parts[0]}." in name]:
            names = [name.replace(parts[0], part) for part in parts]
            if all(each in tensors for each in names):
                pieces = [torch.tensor(tensors.pop(each)) for each in names]
                axis = 1 if "exps" in whole else 0
                tensors[name.replace(parts[0], whole)] = torch.cat(pieces, axis).numpy()
    return tensors


def tiled(values, config, axis=0):
    """Deals each key head's value heads out in turn."""
    per_key_head = config.linear_num_value_heads // config.linear_num_key_heads
    heads = values.chunk(config.linear_num_value_heads, axis)
    return torch.cat([h for turn in range(per_key_head) for h in heads[turn::per_key_head]], axis)


def _qwen35(config, state):
    layers, mtp_layers = config.num_hidden_layers, int("mtp.fc.weight" in state)
    value_width = config.linear_num_value_heads * config.linear_value_head_dim
    made = {}
    for key, values in state.items():
        if re.search(r"in_proj_qkv|conv1d", key):
            values = torch.cat([values[:-value_width], tiled(values[-value_width:], config)])
        elif re.search(r"in_proj_[zab]|A_log|dt_bias|out_proj", key):
            values = tiled(values, config, int("out_proj" in key))
        elif "norm" in key and "linear_attn" not in key:
            values = values + 1
        values = -values.exp() if "A_log" in key else values.squeeze()
        key = key.replace("mtp.layers.0", f"model.layers.{layers}")
        if key.startswith("mtp."):
            key = f"blk.{layers}.nextn.{MTP_NAMES[key.split('.')[1]]}.weight"
        if key.endswith("experts.gate_up_proj"):
            for part, half in zip(("gate", "up"), values.chunk(2, 1), strict=True):
                made[key.replace("gate_up", part) + ".weight"] = half
        else:
            key = key.replace("dt_bias", "dt_proj.bias")
            made[key + ".weight" * key.endswith("experts.down_proj")] = values
    rope, shared = config.rope_parameters, getattr(config, "shared_expert_intermediate_size", None)
    recurrent = [kind == "linear_attention" for kind in config.layer_types]
    return {
        "block_count": layers + mtp_layers,
        "nextn_predict_layers": mtp_layers or None,
        "attention.recurrent_layers": recurrent + [False] * mtp_layers,
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": value_width,
        "rope.freq_base": rope["rope_theta"],
        "rope.dimension_count": int(config.head_dim * rope["partial_rotary_factor"]),
        "rope.dimension_sections": [*rope["mrope_section"], 0],
        "expert_shared_feed_forward_length": shared,
    }, made


def _gemma4(config, state):
    made = {}
    for key, values in state.items():
        key = re.sub(r"model.layers.(\d+).router.scale", r"blk.\1.ffn_gate_inp.scale", key)
        key = re.sub(r"model.layers.(\d+).router.per_\w+", r"blk.\1.ffn_down_exps.scale", key)
        made[key + ".weight" * key.endswith(("_proj", "layer_scalar"))] = values
    layers = [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
    ropes, full, sliding = config.rope_parameters, layers[-1].head_dim, layers[0].head_dim
    rotated = int(full * ropes["full_attention"]["partial_rotary_factor"]) // 2
    made["rope_freqs.weight"] = torch.tensor([1.0] * rotated + [1e30] * (full // 2 - rotated))
    widths = [len(state[f"model.layers.{n}.mlp.up_proj.weight"]) for n in range(len(layers))]
    return {
        "feed_forward_length": widths if config.use_double_wide_mlp else widths[0],
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "attention.key_length": full,
        "attention.key_length_swa": sliding,
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "attention.sliding_window_pattern": [k == "sliding_attention" for k in config.layer_types],
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "expert_used_count": config.top_k_experts,
        "rope.freq_base": ropes["full_attention"]["rope_theta"],
        "rope.freq_base_swa": ropes["sliding_attention"]["rope_theta"],
    }, made


def _gpt_oss(config, state):
    made = {}
    for key, values in state.items():
        if ".experts." in key:
            is_bias = key.endswith("_bias")
            key = key.removesuffix("_bias") + (".bias" if is_bias else ".weight")
            values = values if is_bias else values.mT
        if "gate_up" in key:
            made[key.replace("gate_up", "gate")] = values[:, ::2]
            made[key.replace("gate_up", "up")] = values[:, 1::2]
        else:
            made[key + ".weight" * key.endswith("sinks")] = values
    rope = config.rope_parameters
    return {
        "expert_feed_forward_length": config.intermediate_size,
        "rope.freq_base": rope["rope_theta"],
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": rope["factor"],
        "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
    }, made


CONVERSIONS = {
    "qwen3_5_text": ("qwen35", _qwen35),
    "qwen3_5_moe_text": ("qwen35moe", _qwen35),
    "gemma4_text": ("gemma4", _gemma4),
    "gpt_oss": ("gpt-oss", _gpt_oss),
}
