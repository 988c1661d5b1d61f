"""A random layer for multi-token prediction, made of transformers' modules."""

import safetensors.torch
import torch
from transformers.modeling_layers import MtpLayer

# From the parts of transformers' layer to their published names.
QWEN_NAMES = {
    "enorm.": "mtp.pre_fc_norm_embedding.",
    "hnorm.": "mtp.pre_fc_norm_hidden.",
    "eh_proj.": "mtp.fc.",
    "post_norm.": "mtp.norm.",
    "mtp_block.": "mtp.layers.0.",
}


def add_mtp(folder, model, seed=0):
    """Adds one to the checkpoint that `save_tiny` wrote, as its makers publish it."""
    decoder = model.get_decoder()
    config, count = decoder.config, len(decoder.layers)
    # Made as the last layer that has attention is.
    index = max(n for n, layer in enumerate(decoder.layers) if hasattr(layer, "self_attn"))
    layer = MtpLayer(config, type(decoder.layers[index]), type(decoder.norm), index).eval()
    torch.manual_seed(seed)
    for parameter in layer.parameters():
        parameter.data.normal_(*((0.7, 0.3) if parameter.dim() == 1 else (0, 0.2)))

    path = folder / "model.safetensors"
    tensors = {name: value.clone() for name, value in safetensors.torch.load_file(path).items()}
    names = QWEN_NAMES
    if not config.model_type.startswith("qwen"):
        at = f"model.layers.{count}."
        names = {part: at + part for part in ("enorm.", "hnorm.", "eh_proj.")}
        names |= {"post_norm.": f"{at}shared_head.norm.", "mtp_block.": at}
        tensors[f"{at}embed_tokens.weight"] = decoder.embed_tokens.weight.data.clone()
        tensors[f"{at}shared_head.head.weight"] = model.lm_head.weight.data.clone()
    for name, value in _by_expert(layer.state_dict()):
        part, rest = name.split(".", 1)
        tensors[names[f"{part}."] + rest] = value.clone()
    safetensors.torch.save_file(tensors, path)
    return layer


def _by_expert(tensors):
    for name, value in tensors.items():
        at, _, fused = name.rpartition(".experts.")
        if not at:
            yield name, value
            continue
        modules = ["down_proj"] if fused == "down_proj" else ["gate_proj", "up_proj"]
        for expert, matrix in enumerate(value):
            for module, part in zip(modules, matrix.chunk(len(modules)), strict=True):
                yield f"{at}.experts.{expert}.{module}.weight", part


def mtp_logits(model, layer, tokens, first_entry=0):
    """Gives a function from a path of guesses after these tokens to the next guess's logits."""
    decoder = model.get_decoder()
    known = decoder(input_ids=torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state

    def logits(path):
        states = known[:, first_entry:]
        for depth in range(len(path) + 1):
            ids = torch.tensor([tokens[first_entry + 1 :] + path[:depth]])
            embedded, count = decoder.embed_tokens(ids), ids.shape[1]
            positions = torch.arange(count)[None] + first_entry + 1
            has_three_axes = hasattr(decoder.rotary_emb, "mrope_section")
            angles = decoder.rotary_emb(
                embedded, positions.expand(3, 1, -1) if has_three_axes else positions
            )
            mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
            made = layer(embedded, states, angles, mask, positions, None)
            states = torch.cat([states, made[:, -1:]], 1)
        return model.lm_head(states[0, -1])

    return logits
