"""The flags of `vllm serve`: what each means here, or what to use in its place."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

import msgspec

from nereid.settings import flag_for


class Translation(NamedTuple):
    """The settings that one use of a flag comes to."""

    settings: dict[str, Any]
    remark: str = ""  # for the log, where the user gets something other than vLLM would give


@dataclass(frozen=True)
class Alias:
    """A flag that is accepted. `read` takes its values, or raises ValueError with advice."""

    flags: str  # with spaces between them
    about: str
    read: Callable[..., Translation]
    nargs: int | str = 1


DTYPES = {"half": "float16", "float": "float32"}
_STORED_FORMATS = r"(awq|gptq)(_marlin)?|compressed-tensors|auto-round|gguf|mxfp4|moe_wna16"
_DRAFTERS = {
    "ngram": "ngram",
    "draft_model": "draft",
    "medusa": "medusa",
    "eagle": "eagle",
    "eagle3": "eagle",
    "mtp": "mtp",
}


def _count(text: str) -> int:
    """Reads a number as vLLM does: 8k is 8000, and 8K is 8192."""
    found = re.fullmatch(r"(\d+)([KM]?)|(\d+(?:\.\d+)?)([km])", text.strip())
    if not found:
        raise ValueError(f"expected a number such as 8192, 8K or 8k, not {text!r:.60}")
    unit = {"": 1, "k": 10**3, "m": 10**6, "K": 1 << 10, "M": 1 << 20}[found[2] or found[4] or ""]
    return int(Decimal(found[1] or found[3]) * unit)


def _number(kind: type, what: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            return kind(text)
        except ValueError:
            raise ValueError(f"expected {what}, not {text!r:.60}") from None

    return parse


_whole, _share = _number(int, "a whole number"), _number(float, "a share such as 0.9")


def _context_length(text: str) -> int | None:
    return None if text.lower() in ("-1", "auto") else _count(text)


def _same(flags: str, setting: str, parse: Callable[[str], Any] = str, about: str = "") -> Alias:
    return Alias(
        flags, f"`{flag_for(setting)}`{about}", lambda text: Translation({setting: parse(text)})
    )


def _switch(flags: str, setting: str, value: str | int) -> Alias:
    return Alias(
        flags, f"`{flag_for(setting)} {value}`", lambda: Translation({setting: value}), nargs=0
    )


def _quantization(name: str) -> Translation:
    if name in ("fp8", "int8", "int4", "None"):
        return Translation({"quantize": None if name == "None" else name})
    if re.fullmatch(_STORED_FORMATS, name.lower()):
        return Translation({}, "the checkpoint's own files say whether it is quantized, and how")
    raise ValueError(
        f"{name!r:.60} is not supported. Use --quantize int8, int4 or fp8, or a checkpoint in "
        "AWQ, GPTQ, FP8, MXFP4, compressed-tensors or GGUF"
    )


def _kv_cache_dtype(name: str) -> Translation:
    if name in ("auto", "int8"):
        return Translation({"kv_precision": name})
    if name in ("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_inc"):
        return Translation({"kv_precision": "int8"}, "the cache's 8 bits are int8, not fp8")
    raise ValueError("expected auto, which is the model's --dtype, or fp8 or int8")


class _LoraModule(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    path: str
    base_model_name: str | None = None


class _SpeculativeConfig(msgspec.Struct, forbid_unknown_fields=True):
    method: str | None = None
    model: str | None = None
    num_speculative_tokens: int | None = None
    # Settings of vLLM's own drafters, which change no reply.
    prompt_lookup_max: int | None = None
    prompt_lookup_min: int | None = None
    draft_tensor_parallel_size: int | None = None


def _decode(text: str, kind: Any) -> Any:
    try:
        return msgspec.json.decode(text, type=kind, strict=False)
    except msgspec.DecodeError as cause:
        raise ValueError(str(cause).replace("`", "")) from None


def _lora_modules(*items: str) -> Translation:
    adapters = []
    for item in filter(None, map(str.strip, items)):
        if item.startswith(("{", "[")):
            modules = _decode(item if item[0] == "[" else f"[{item}]", list[_LoraModule])
            adapters += [f"{module.name}={module.path}" for module in modules]
        else:
            adapters.append(item)
    return Translation({"lora": adapters})


def _speculative_config(text: str) -> Translation:
    config = _decode(text, _SpeculativeConfig)
    method, model = config.method, config.model
    if model in ("ngram", "[ngram]"):
        method, model = "ngram", None
    if not (method or model):
        raise ValueError("expected a method or a model")
    drafter = _DRAFTERS.get(re.sub(r".*_mtp$", "mtp", method)) if method else "auto"
    if not drafter:
        raise ValueError(f"the method is one of {', '.join(_DRAFTERS)}, or see --speculation")
    length = config.num_speculative_tokens
    model = None if drafter == "mtp" else model  # vLLM's MTP names the served model
    return Translation({"speculation": drafter, "draft_model": model, "draft_length": length})


def _media_limits(text: str) -> Translation:
    if not text.lstrip().startswith("{"):  # the older form: image=4,video=0
        text = json.dumps({k: v for k, _, v in (pair.partition("=") for pair in text.split(","))})
    limits = _decode(text, dict[str, int])
    images = limits.pop("image", None)
    others = " and ".join(kind for kind, most in limits.items() if most)
    remark = f"requests may have images, but no {others}" if others else ""
    return Translation({} if images is None else {"max_images": images}, remark)


ALIASES = [
    _same("--port", "api_port", _whole, ". A port of Triton's that it takes moves to 9000"),
    _same("--max-model-len", "context_length", _context_length, ". 8K is 8192, and 8k 8000"),
    _same("--max-num-seqs", "max_batch_size", _count),
    _same("--max-num-batched-tokens", "max_prefill_tokens", _count, ". Decoding is on top of it"),
    _same("--gpu-memory-utilization", "total_memory_share", _share),
    _same("--tensor-parallel-size -tp", "tensor_parallel", _whole),
    _same("--data-parallel-size -dp", "replicas", _whole),
    Alias("--quantization -q", "`--quantize`. A quantized checkpoint needs none", _quantization),
    Alias("--kv-cache-dtype", "`--kv-precision`. fp8 gives int8", _kv_cache_dtype),
    Alias("--lora-modules", "`--lora`, for each NAME=PATH or JSON object", _lora_modules, "+"),
    Alias(
        "--speculative-config",
        "`--speculation`, `--draft-model` and `--draft-length`",
        _speculative_config,
    ),
    Alias("--limit-mm-per-prompt", "`--max-images`", _media_limits),
    _switch("--language-model-only", "max_images", 0),
    Alias(
        "--allowed-media-domains",
        "`--image-hosts`",
        lambda *hosts: Translation({"image_hosts": ",".join(hosts)}),
        "+",
    ),
    Alias(
        "--reasoning-parser",
        "`--reasoning separate`, whichever it names",
        lambda name: Translation({"reasoning": "separate" if name else "inline"}),
    ),
    _switch("--enforce-eager", "graphs", "off"),
    _switch("--no-enforce-eager", "graphs", "auto"),
    _switch("--enable-log-requests", "log_requests", "all"),
    _switch("--disable-log-requests --no-enable-log-requests", "log_requests", "off"),
    _same("--api-server-count", "gateway_workers", _whole),
    _same("--ssl-certfile", "api_cert"),
    _same("--ssl-keyfile", "api_cert_key"),
]

# These ask for what Nereid does anyway. A switch takes no value, and an option takes any.
IGNORED_SWITCHES = (
    "--enable-prefix-caching",
    "--enable-chunked-prefill",
    "--enable-auto-tool-choice",
    "--enable-lora",
    "--enable-reasoning",
    "--enable-prompt-tokens-details",
    "--enable-request-id-headers",
    "--async-scheduling",
    "--disable-log-stats",
    "--disable-uvicorn-access-log",
    "--disable-fastapi-docs",
)
IGNORED_OPTIONS = ("--tool-call-parser", "--guided-decoding-backend", "--swap-space")


class Refusal(NamedTuple):
    """Flags that are not supported, and what to do in their place."""

    flags: str
    advice: str
    accepted: tuple[str, ...] = ()  # values that ask for what Nereid does


REFUSALS = [
    Refusal(
        "--pipeline-parallel-size -pp",
        "split each layer with --tensor-parallel, or place layers on devices with --rules",
        ("1",),
    ),
    Refusal("--enable-expert-parallel", "--tensor-parallel splits the experts too"),
    Refusal(
        "--distributed-executor-backend",
        "--tensor-parallel starts one host's ranks by itself",
        ("mp", "uni"),
    ),
    Refusal(
        "--nnodes --node-rank --master-addr --master-port",
        "start `nereid serve` on each host with torchrun",
    ),
    Refusal("--cpu-offload-gb", "place layers on the CPU with --rules", ("0",)),
    Refusal("--block-size", "the device decides a page's size; leave it out", ("16",)),
    Refusal(
        "--num-gpu-blocks-override --kv-cache-memory-bytes", "size the pool with --kv-cache-tokens"
    ),
    Refusal(
        "--no-enable-prefix-caching",
        "the cache is always on; a request's cache_salt keeps it from sharing with others",
    ),
    Refusal("--no-enable-chunked-prefill", "raise --max-prefill-tokens for larger chunks"),
    Refusal(
        "--scheduling-policy",
        "requests run by their priority, and then in order of arrival",
        ("fcfs", "priority"),
    ),
    Refusal("--seed", "give each request a seed"),
    Refusal("--max-logprobs", "--max-reply-log-probs limits those of a whole reply"),
    Refusal(
        "--generation-config",
        "defaults come from the model's generation_config.json, and a request overrides them",
        ("auto",),
    ),
    Refusal("--override-generation-config", "give those options in each request"),
    Refusal(
        "--hf-overrides --rope-scaling --rope-theta --hf-config-path",
        "edit config.json in a copy of the model's folder",
    ),
    Refusal(
        "--tokenizer --tokenizer-revision --skip-tokenizer-init",
        "the tokenizer is the one in the model's folder or GGUF file",
    ),
    Refusal(
        "--load-format --config-format --model-impl --tokenizer-mode",
        "the model's files decide how it is loaded; leave it out",
        ("auto", "safetensors", "gguf", "hf"),
    ),
    Refusal(
        "--task --runner --convert",
        "every server both generates and embeds; leave it out",
        ("auto", "generate"),
    ),
    Refusal("--download-dir", "set HF_HUB_CACHE"),
    Refusal("--hf-token", "set HF_TOKEN"),
    Refusal("--chat-template-content-format", "give a --chat-template that reads text", ("auto",)),
    Refusal("--default-chat-template-kwargs", "give chat_template_kwargs in each request"),
    Refusal("--mm-processor-kwargs", "override preprocessor_config.json with --image-processor"),
    Refusal("--allowed-local-media-path", "send images as data URLs, or see --image-hosts"),
    Refusal("--max-cpu-loras", "adapters beyond --max-loras are read from disk; leave it out"),
    Refusal("--speculative-model --num-speculative-tokens", "use --draft-model and --draft-length"),
    Refusal(
        "--compilation-config --optimization-level -O --max-seq-len-to-capture",
        "use --graphs and --max-buckets",
    ),
    Refusal("--attention-backend", "the device decides; --kernels reference is plain torch"),
    Refusal("--enable-sleep-mode", "to replace a running server's weights, use --update-dir"),
    Refusal("--kv-transfer-config", "servers share no cache; use --replicas, or a router"),
    Refusal("--otlp-traces-endpoint", "set OTEL_EXPORTER_OTLP_ENDPOINT"),
    Refusal("--uvicorn-log-level --max-log-len", "use --log-requests"),
    Refusal(
        "--allow-credentials --allowed-methods --allowed-headers", "--allowed-origins is enough"
    ),
    Refusal(
        "--uds --root-path --middleware --ssl-ca-certs --ssl-cert-reqs",
        "put a proxy in front of the gateway",
    ),
]
