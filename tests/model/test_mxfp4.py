"""gpt-oss's MXFP4 experts in safetensors, against transformers' dequantization."""

import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from nereid import StartupError
from nereid.model.checkpoint import open_checkpoint
from nereid.model.files import list_file_tensors
from nereid.model.quantized.mxfp4 import split_mxfp4_experts
from support.gguf_files import assert_same_logits
from support.models import edit_json, save_tiny

SIZES = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "sliding_window": 20}
SIZES |= {"num_local_experts": 4, "num_experts_per_tok": 2}
STACK = "model.layers.0.mlp.experts.gate_up_proj"


@pytest.fixture
def packed(tmp_path):
    """Saves a model as OpenAI does. Gives its tensors, and transformers' model of their values."""
    model = save_tiny(tmp_path, "gpt_oss", **SIZES)
    state = model.state_dict()
    for key in [key for key in state if key.endswith("_proj")]:
        stack = state.pop(key)
        experts, inputs, outputs = stack.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
        stack.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        state |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
    save_file(state, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"}, dtype=None)
    return state, model


@pytest.mark.parametrize("kernels", ["reference", "auto"])
def test_logits_are_those_of_the_dequantized_model(kernels, packed, tmp_path):
    assert open_checkpoint(str(tmp_path)).dtype == torch.bfloat16
    assert_same_logits(tmp_path, packed[1], kernels=kernels)


def test_any_part_of_an_expert_stays_packed_and_exact(packed, tmp_path):
    found = {
        s.key: s for s in split_mxfp4_experts(list_file_tensors(tmp_path / "model.safetensors"))
    }
    experts, part = packed[1].model.layers[1].mlp.experts, (slice(5, 41), slice(32, 64))
    expected = {
        "gate_proj": (experts.gate_up_proj[2].T[::2], experts.gate_up_proj_bias[2, ::2]),
        "up_proj": (experts.gate_up_proj[2].T[1::2], experts.gate_up_proj_bias[2, 1::2]),
        "down_proj": (experts.down_proj[2].T, experts.down_proj_bias[2]),
    }
    for module, (weight, bias) in expected.items():
        name = f"model.layers.1.mlp.experts.2.{module}"
        assert found[f"{name}.weight"].read().equal(weight)
        assert found[f"{name}.weight"].read_packed(*part).dequantize().equal(weight[part])
        assert found[f"{name}.bias"].read(part[0]).equal(bias[part[0]])


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("scales", None, "gate_up_proj_blocks without .*gate_up_proj_scales"),
        ("scales", lambda values: values.float(), "scales .* is torch.float32, not torch.uint8"),
        ("blocks", lambda values: values.flatten(2), "not that of experts' MXFP4 blocks"),
        ("bias", lambda values: values[:3], r"shape \[3, 192\], but .*_blocks implies \[4, 192"),
    ],
)
def test_stacks_that_do_not_fit_together_are_named(part, change, message, packed, tmp_path):
    state, key = packed[0], f"{STACK}_{part}"
    values = state.pop(key)
    save_file(state | ({key: change(values)} if change else {}), tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=message):
        open_checkpoint(str(tmp_path))
