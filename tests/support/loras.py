"""LoRA adapters that peft makes, and the models that it merges them into."""

import copy
import warnings

import torch


def save_lora(folder, base, seed=0, size=0.1, **config):
    """Saves a random adapter of the model, and gives the merged model."""
    import peft

    torch.manual_seed(seed)
    config = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | config
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**config))
        for name, parameter in model.named_parameters():
            if ".lora_" in name and "vis" not in name:  # a vision tower's stay as text leaves them
                parameter.data.normal_(0, size)
        model.save_pretrained(folder, save_embedding_layers=False)
        return model.merge_and_unload().eval()


def save_two_loras(folder, base):
    """Gives their merged models by name, and the base's by "". Each folder has its name."""
    patterns = {
        "rank_pattern": {"v_proj": 19, r"layers\.0\.mlp\.down_proj": 1},
        "alpha_pattern": {"layers.1.self_attn.q_proj": 20},
        "target_modules": ["q_proj", "v_proj", "up_proj", "down_proj"],
    }
    return {
        "": base,
        "plain": save_lora(folder / "plain", base, seed=1),
        "odd": save_lora(folder / "odd", base, seed=2, r=3, use_rslora=True, **patterns),
    }
