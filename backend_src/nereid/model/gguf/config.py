"""Turns a GGUF file's metadata into the values of a config.json and a generation_config.json."""

from nereid.errors import StartupError
from nereid.model.gguf.architectures import ARCHITECTURES
from nereid.model.gguf.architectures.common import Values
from nereid.model.gguf.header import Header, MetadataSection

SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def architecture_of(header: Header) -> str:
    general = MetadataSection(header.metadata, "general.")
    general.expect("type", "model")
    name = str(general.take("architecture"))
    if name not in ARCHITECTURES:
        raise StartupError(f"its architecture {name!r} is not one of {', '.join(ARCHITECTURES)}")
    return name


def read_config(header: Header) -> Values:
    name = architecture_of(header)
    keys = MetadataSection(header.metadata, f"{name}.")
    if "token_embd.weight" not in header.tensors:
        raise StartupError("it has no tensor token_embd.weight")
    values = {
        "vocab_size": keys.number("vocab_size", header.tensors["token_embd.weight"].shape[0]),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "pad_token_id": None,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    values |= ARCHITECTURES[name].read_config(keys, header)
    keys.expect("attention.causal", True)
    keys.expect("expert_gating_func", 1)  # softmax
    keys.expect("expert_weights_scale", 0, 1)
    for key in ("expert_count", "expert_used_count", "expert_shared_feed_forward_length"):
        keys.expect(key, 0)
    keys.check_all_taken(harmless=r"pooling_type|rope\.scaling\.finetuned")
    return values


def read_generation_config(header: Header) -> Values:
    keys = MetadataSection(header.metadata, "general.sampling.")
    given = {name: keys.number(key, None) for key, name in SAMPLING.items()}
    values = {name: round(value, 6) for name, value in given.items() if value is not None}
    if values.get("top_k", 0) < 0:  # llama.cpp's way to turn top-k off
        values["top_k"] = 0
    if suppressed := header.metadata.get("tokenizer.ggml.suppress_tokens"):
        values["suppress_tokens"] = suppressed
    return values | {"do_sample": values.get("temperature", 0) > 0}
