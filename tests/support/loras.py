"""LoRA adapters that peft makes, and the models that it merges them into."""

import copy
import re
import warnings

import numpy as np
import torch

from support.models import greedy, random_ids

COUNT = 10
GREEDY = {"max_tokens": COUNT, "ignore_eos": True, "return_log_probs": True}


def save_lora(folder, base, seed=0, size=0.1, **config):
    """Saves a random adapter of the model, and gives the merged model."""
    import peft

    torch.manual_seed(seed)
    config = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | config
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**config))
        for name, parameter in model.named_parameters():
            # Training on text leaves those that only an image reaches as they were.
            if ".lora_" in name and not re.search("vision|visual|connector", name):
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


def check_reply(reply, model, prompt):
    assert reply.token_ids == greedy(model, prompt, len(reply.token_ids), eos_token_id=None)
    logits = model(torch.tensor([prompt + reply.token_ids])).logits[0, len(prompt) - 1 : -1]
    np.testing.assert_allclose(reply.log_probs, logits.log_softmax(-1).amax(-1), atol=2e-4)


def check_batch(llm, models, lengths=(40, 3), **options):
    """The same prompts go to every adapter, so pages that crossed over would show."""
    cases = [(random_ids(length), name) for length in lengths for name in models]
    requests = [(prompt, {"lora_name": name}) for prompt, name in cases]
    replies = llm.generate_many(requests, **GREEDY | options)
    for (prompt, name), reply in zip(cases, replies, strict=True):
        check_reply(reply, models[name], prompt)
    assert len({tuple(reply.log_probs) for reply in replies}) == len(replies)
    return replies
