"""Short replies of small random models on the device, scored by transformers on the CPU."""

import tempfile
from functools import partial
from typing import Any

import torch
import transformers
from msgspec import structs

from nereid.devices.findings import Finding
from nereid.engine.core import Engine
from nereid.engine.startup import start_engine
from nereid.model.checkpoint import open_checkpoint
from nereid.options import Options
from nereid.settings import Settings

SIZES = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
# Together, these families call every kind of kernel.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "head_dim": 64}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "deepseek_v3": {"first_k_dense_replace": 1, "n_routed_experts": 8, "num_experts_per_tok": 4}
    | {"n_group": 1, "topk_group": 1, "moe_intermediate_size": 64, "num_key_value_heads": 4}
    | {"kv_lora_rank": 64, "q_lora_rank": 64},
}
SMALL = {"max_batch_size": 4, "max_prefill_tokens": 64, "max_buckets": 8, "kv_cache_tokens": 1024}
PROMPT_LENGTHS, REPLY_LENGTH = (90, 5), 16
# The mean difference in a token's log probability. A random token's would be several.
TOLERANCE = 0.3


def check_family(settings: Settings, family: str) -> list[Finding]:
    """Starts a random model. Gives the start-up checks' findings, and one for its replies."""
    torch.manual_seed(0)
    # Weights of the usual size would make all tokens about equally likely.
    sizes = SIZES | FAMILIES[family] | {"initializer_range": 0.08, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(family, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        settings = structs.replace(settings, model=f"a random {family}", **SMALL)
        engine = start_engine(settings, open_checkpoint(folder))
    distance = partial(_distance, engine, model.float())
    return [*engine.findings, Finding.of("replies", "against the CPU", distance, TOLERANCE)]


@torch.no_grad()
def _distance(engine: Engine, model: Any) -> float:
    prompts = [torch.randint(SIZES["vocab_size"], (size,)).tolist() for size in PROMPT_LENGTHS]
    options = Options(max_tokens=REPLY_LENGTH, temperature=0, return_log_probs=True)
    for index, prompt in enumerate(prompts):
        engine.submit(str(index), prompt, options)
    outputs = []
    while engine.busy:
        outputs += engine.step()
    differences = []
    for index, prompt in enumerate(prompts):
        own = [output for output in outputs if output.request_id == str(index)]
        reply = [token for output in own for token in output.ids]
        if len(reply) < REPLY_LENGTH:
            return torch.inf
        logits = model(torch.tensor([prompt + reply[:-1]])).logits[0, len(prompt) - 1 :]
        expected = logits.log_softmax(-1)[range(len(reply)), reply]
        differences.append(expected - torch.tensor([p for output in own for p in output.log_probs]))
    return float(torch.cat(differences).abs().mean())
