"""What llama.cpp's converter does to each architecture, by `general.architecture`."""

from nereid.model.gguf.architectures import gemma, gemma4, gpt2, gpt_oss, llamas, qwen35

ARCHITECTURES = {
    "llama": llamas.LLAMA,
    "qwen2": llamas.QWEN2,
    "qwen3": llamas.QWEN3,
    "qwen3moe": llamas.QWEN3_MOE,
    "qwen35": qwen35.DENSE,
    "qwen35moe": qwen35.MOE,
    "gemma2": gemma.GEMMA2,
    "gemma3": gemma.GEMMA3,
    "gemma4": gemma4.GEMMA4,
    "gpt2": gpt2.GPT2,
    "gpt-oss": gpt_oss.GPT_OSS,
}
