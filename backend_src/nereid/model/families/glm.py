"""GLM-4.5 and later: DeepSeek-V3's experts, behind attention that turns a part of each head."""

from dataclasses import replace

from transformers import PretrainedConfig

from nereid.model.families import parts
from nereid.model.families.deepseek import like_deepseek_v3
from nereid.model.spec import DecoderSpec


def glm4_moe(config: PretrainedConfig) -> DecoderSpec:
    attention = replace(
        parts.attention(config, partial_rope=True),
        out_bias=False,
        query_key_norms=parts.QUERY_KEY_NORMS if config.use_qk_norm else None,
    )
    return like_deepseek_v3(config, attention)
