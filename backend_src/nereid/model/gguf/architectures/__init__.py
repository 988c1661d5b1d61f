"""What llama.cpp's converter does to each architecture, by `general.architecture`."""

from nereid.model.gguf.architectures import gemma, gemma4, gpt2, gpt_oss, llama, qwen35

ARCHITECTURES = {
    "llama": llama.LLAMA,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "qwen3moe": llama.QWEN3_MOE,
    "qwen35": qwen35.DENSE,
    "qwen35moe": qwen35.MOE,
    "gemma2": gemma.GEMMA2,
    "gemma3": gemma.GEMMA3,
    "gemma4": gemma4.GEMMA4,
    "gpt2": gpt2.GPT2,
    "gpt-oss": gpt_oss.GPT_OSS,
}
