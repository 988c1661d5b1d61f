"""The server's settings. Each is a flag of `nereid serve` and a NEREID_* variable."""

import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from nereid.declared import Field, build, fields_of
from nereid.errors import StartupError
from nereid.options import MAX_DRAFT_LENGTH, MAX_LORA_NAME, Speculation

MAX_LORAS = 1024  # that requests may name
LIST_SETTINGS = ("lora", "model_alias")  # whose flags may be repeated
# The headings in --help and the reference, each keyed by the first setting under it.
_SECTIONS = {
    "model": "The model",
    "weights": "Replacing weights",
    "lora": "LoRA adapters",
    "dtype": "Precision",
    "device": "Devices",
    "speculation": "Speculation",
    "shapes": "Static shapes and graphs",
    "context_length": "Context, memory and batches",
    "max_images": "Images",
    "max_reply_log_probs": "Replies and conversations",
    "tokenizer_threads": "Processes",
    "log_requests": "Logs and profiles",
    "host": "Addresses",
    "served_model_name": "The gateway",
    "api_key": "Access",
    "triton_url": "From the gateway to Triton",
}


def _count(description: str, least: int = 1) -> Meta:
    return Meta(ge=least, description=description)


def _workers(description: str) -> Meta:
    return Meta(ge=1, le=64, description=description)


def _seconds(description: str) -> Meta:
    return Meta(gt=0, le=1e6, description=description)


def _file(description: str) -> Meta:
    return Meta(min_length=1, description=description)


def _port(description: str) -> Meta:
    return Meta(ge=1, le=65535, description=description)


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: Annotated[
        str, Meta(min_length=1, description="A Hugging Face hub id, a folder, or a .gguf file.")
    ] = "HuggingFaceTB/SmolLM2-360M-Instruct"
    revision: Annotated[str, Meta(description="A branch, tag or commit on the hub.")] | None = None
    trust_remote_code: Annotated[
        bool, Meta(description="Run the Python code that a checkpoint comes with.")
    ] = False
    chat_template: (
        Annotated[str, _file("A Jinja file to use, or the name of one of the model's templates.")]
        | None
    ) = None
    weights: (
        Annotated[str, Meta(description="A checkpoint whose tensors replace the model's own.")]
        | None
    ) = None
    weights_version: Annotated[int, _count("What responses report. Each update adds 1.", 0)] = 0
    update_dir: (
        Annotated[str, Meta(description="Allows live updates, from checkpoints in this folder.")]
        | None
    ) = None
    update_wait_seconds: Annotated[
        float, _seconds("An update is given up if running requests last longer than this.")
    ] = 300
    lora: Annotated[
        tuple[Annotated[str, Meta(max_length=4096)], ...],
        Meta(max_length=MAX_LORAS, description="A LoRA adapter: NAME=FOLDER or NAME=HUB_ID."),
    ] = ()
    lora_dir: (
        Annotated[str, _file("Allows loading and unloading adapters, from this folder.")] | None
    ) = None
    max_loras: Annotated[
        int, Meta(ge=1, le=256, description="Adapters in memory at once, and so in one batch.")
    ] = 8
    max_lora_rank: (
        Annotated[
            int, Meta(ge=1, le=1024, description="Unset: that of `--lora`, or 64 if more may come.")
        ]
        | None
    ) = None
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"],
        Meta(description="auto is the checkpoint's, but bfloat16 for float16 on a CPU or Gaudi."),
    ] = "auto"
    quantize: (
        Annotated[
            Literal["int8", "int4", "fp8"], Meta(description="Round the weights as they load.")
        ]
        | None
    ) = None
    int8_activations: (
        Annotated[
            bool,
            Meta(description="Round integer weights' inputs to 8 bits. Unset: only a file's."),
        ]
        | None
    ) = None
    kv_precision: Annotated[
        Literal["auto", "int8"], Meta(description="Of the KV cache. auto is the model's dtype.")
    ] = "auto"
    rules: (
        Annotated[str, Meta(description="A TOML file of precisions and devices, by module.")] | None
    ) = None
    weight_cache: Annotated[
        str, Meta(min_length=1, description="A folder for repacked weights, or auto, or off.")
    ] = "auto"
    device: Annotated[
        str, Meta(description="cpu, cuda, hpu, npu, xpu or tt, or the first to use, as in cuda:1.")
    ] = "auto"
    tensor_parallel: Annotated[int, _count("Devices that share each layer of the model.")] = 1
    replicas: Annotated[int, _count("Copies of the model, each on devices of its own.")] = 1
    kernels: Annotated[
        Literal[
            "auto",
            "amx",
            "avx512bf16",
            "avx512vnni",
            "avx512",
            "avxvnni",
            "avx2",
            "neon",
            "portable",
            "reference",
        ],
        Meta(description="auto is the best that can run. reference is plain torch."),
    ] = "auto"
    check_kernels: Annotated[
        bool, Meta(description="At start-up, replace kernels and graphs that plain torch refutes.")
    ] = True
    threads: Annotated[int, _count("CPU threads. Unset: one for each usable core.")] | None = None
    speculation: Annotated[
        Speculation, Meta(description="The drafter for requests that name none.")
    ] = "auto"
    draft_model: (
        Annotated[str, Meta(description="A smaller model, or Medusa, EAGLE or ReDrafter weights.")]
        | None
    ) = None
    draft_length: (
        Annotated[
            int,
            Meta(ge=1, le=MAX_DRAFT_LENGTH, description="Unset: each drafter has its own default."),
        ]
        | None
    ) = None

    shapes: Annotated[
        Literal["auto", "static", "dynamic"],
        Meta(description="static pads steps to buckets. auto does so on an accelerator."),
    ] = "auto"
    graphs: Annotated[
        Literal["auto", "replay", "compile", "off"],
        Meta(description="How static steps run: as the device's graphs, or by torch.compile."),
    ] = "auto"
    graph_prompts: Annotated[
        bool, Meta(description="Capture graphs of prompts and drafts, not only of decoding.")
    ] = True
    trace_region_bytes: Annotated[
        int, Meta(ge=0, le=1 << 32, description="On tt, memory kept for traces. 0: as they need.")
    ] = 0
    max_buckets: Annotated[int, _count("Buckets are spaced to number about this at most.")] = 96
    batch_bucket: (
        Annotated[int, _count("Pad decoding batches to a multiple of this. Unset: 1, 2, 4, 8s.")]
        | None
    ) = None
    prefill_batch_bucket: Annotated[int, _count("The same, for batches of prompts.")] = 1
    prompt_bucket: Annotated[int, _count("Pad prompts to a multiple of this.", 2)] = 128
    warmup_seconds: Annotated[
        float, Meta(ge=0, le=1e6, description="Buckets not warm by then are prepared when met.")
    ] = 1800

    context_length: (
        Annotated[int, _count("The most tokens of prompt and reply. Unset: the model's.", 2)] | None
    ) = None
    attention_window: (
        Annotated[int, _count("Forget all but this many tokens, to run past the context.", 64)]
        | None
    ) = None
    sink_tokens: Annotated[int, _count("The first tokens, which that window always keeps.", 0)] = 4
    memory_share: Annotated[
        float, Meta(gt=0, le=1, description="Of an accelerator's free memory, how much to use.")
    ] = 0.9
    total_memory_share: (
        Annotated[float, Meta(gt=0, le=1, description="In its place: how much of all its memory.")]
        | None
    ) = None
    kv_cache_tokens: (
        Annotated[int, _count("Tokens in the KV pool. Unset: sized from free memory.", 16)] | None
    ) = None
    recurrent_states: (
        Annotated[int, _count("States of recurrent layers, in use or cached. Unset: by memory.")]
        | None
    ) = None
    max_batch_size: (
        Annotated[int, _count("Sequences that run at once. A beam is one. Unset: by the device.")]
        | None
    ) = None
    max_queue: Annotated[int, _count("Further requests that may wait.", 0)] = 1024
    max_prefill_tokens: (
        Annotated[int, _count("Prompt tokens in a step, or fewer if slow. Unset: by the device.")]
        | None
    ) = None
    max_prompt_bytes: Annotated[int, _count("The size of a prompt or a transcript.")] = 1 << 20
    max_images: Annotated[
        int, _count("Images in a prompt or a conversation. 0 loads no vision tower.", 0)
    ] = 16
    max_image_bytes: Annotated[int, _count("The size of all of those files together.")] = 32 << 20
    max_image_pixels: Annotated[
        int, Meta(ge=1, le=1 << 26, description="Width times height, of each.")
    ] = 1 << 26
    image_cache_bytes: Annotated[int, _count("Host memory for encoded images.", 0)] = 1 << 30
    image_processor: (
        Annotated[str, Meta(description="A JSON object that overrides preprocessor_config.json.")]
        | None
    ) = None
    max_reply_log_probs: Annotated[
        int, _count("Log probabilities in one reply, besides those of streamed tokens.")
    ] = 1 << 22
    max_conversations: Annotated[
        int, Meta(ge=1, le=8192, description="Conversations open at once.")
    ] = 1024
    conversation_idle_seconds: Annotated[
        float, Meta(gt=0, le=3000, description="A conversation is dropped after this long unused.")
    ] = 900
    stream_interval_ms: Annotated[
        float,
        Meta(ge=0, le=250, description="Tokens made within this time share a streamed response."),
    ] = 40
    max_stream_rate: (
        Annotated[
            int, _count("Past this many responses a second, that time grows. Unset: 125 a core.")
        ]
        | None
    ) = None
    tokenizer_threads: (
        Annotated[int, _workers("For prompts of each size. Unset: one for 2 cores, up to 8.")]
        | None
    ) = None
    postprocessing_instances: (
        Annotated[int, _workers("Processes that detokenize. Unset: one for 4 cores, up to 3.")]
        | None
    ) = None
    gateway_workers: (
        Annotated[int, _workers("The gateway's processes. Unset: one for 4 cores, up to 8.")] | None
    ) = None
    stall_seconds: Annotated[
        float, _seconds("A part that is silent for this long is restarted.")
    ] = 120
    drain_seconds: Annotated[
        float, _seconds("How long running requests get to finish at shutdown or unload.")
    ] = 10

    log_requests: Annotated[
        Literal["all", "failed", "off"], Meta(description="Which requests get a line in the log.")
    ] = "all"
    step_trace: (
        Annotated[str, Meta(description="A file that gets a line of JSON for each step.")] | None
    ) = None
    profile_steps: Annotated[int, _count("Steps to record with the device's profiler.", 0)] = 0
    profile_wait: Annotated[int, _count("Steps to let pass first.", 0)] = 0
    profile_warmup: Annotated[int, _count("Steps to record and discard after those.", 0)] = 1
    profile_dir: Annotated[str, Meta(description="The folder for profiles.")] = "profile"
    profile_shapes: Annotated[bool, Meta(description="Record each operator's shapes.")] = False
    profile_ranks: Annotated[
        str, Meta(pattern=r"^\d+(,\d+)*$", description="The ranks to profile, as in 0,1.")
    ] = "0"

    host: Annotated[str, Meta(description="The address to listen on.")] = "127.0.0.1"
    http_port: Annotated[int, _port("Triton's HTTP port.")] = 8000
    grpc_port: Annotated[int, _port("Triton's gRPC port.")] = 8001
    metrics_port: Annotated[int, _port("Triton's Prometheus port.")] = 8002
    group_port: Annotated[int, _port("Under torchrun, where the other ranks find rank 0.")] = 29600
    gateway: Annotated[bool, Meta(description="Start the gateway beside Triton.")] = True
    api_port: Annotated[
        int, _port("The gateway's port, for OpenAI's, Anthropic's and TGI's APIs.")
    ] = 9000
    served_model_name: (
        Annotated[str, Meta(description="The name that the gateway lists. Unset: the model's.")]
        | None
    ) = None
    model_alias: Annotated[
        tuple[Annotated[str, Meta(min_length=1, max_length=200)], ...],
        Meta(max_length=64, description="Another name that requests may give the model."),
    ] = ()
    reasoning: Annotated[
        Literal["inline", "separate"],
        Meta(description="Where a chat completion has a <think> block: in `content`, or apart."),
    ] = "inline"
    keepalive_seconds: Annotated[
        float, _seconds("A stream of the gateway that is silent for this long gets a comment.")
    ] = 15
    max_stored_bytes: Annotated[
        int, _count("Of the responses that the gateway keeps for `previous_response_id`.", 0)
    ] = 256 << 20
    metrics_url: (
        Annotated[str, Meta(description="What the gateway's /metrics relays. Unset: our own.")]
        | None
    ) = None
    max_body_bytes: Annotated[int, _count("The size of a request to the gateway.")] = 4 << 20
    client_timeout_seconds: Annotated[
        float, _seconds("The gateway drops a client that sends or reads nothing for this long.")
    ] = 60
    api_key: (
        Annotated[str, Meta(description="Every port but the metrics' then asks for this key.")]
        | None
    ) = None
    allowed_origins: (
        Annotated[
            str, Meta(description="Web pages that may call the gateway: with commas, or JSON.")
        ]
        | None
    ) = None
    image_hosts: (
        Annotated[str, Meta(description="Hosts whose image URLs the gateway fetches, with commas.")]
        | None
    ) = None
    image_fetch_seconds: Annotated[float, _seconds("The most that fetching one may take.")] = 10
    api_cert: Annotated[str, _file("A PEM certificate. The gateway then serves HTTPS.")] | None = (
        None
    )
    api_cert_key: Annotated[str, _file("Its private key, unless that file holds it.")] | None = None
    triton_url: (
        Annotated[str, Meta(description="Where the gateway finds Triton's gRPC. Unset: our own.")]
        | None
    ) = None
    triton_ca: Annotated[str, _file("Reach Triton by TLS, trusting this PEM file.")] | None = None
    triton_name: (
        Annotated[str, Meta(description="The name on Triton's certificate, if not its address.")]
        | None
    ) = None
    triton_cert: Annotated[str, _file("A PEM certificate to show to Triton.")] | None = None
    triton_cert_key: Annotated[str, _file("Its private key.")] | None = None

    def __post_init__(self) -> None:
        # Not a declared pattern, whose refusal would quote the key.
        if self.api_key is not None and not re.fullmatch(r"[!-~]{1,512}", self.api_key):
            raise StartupError("api_key: expected 1 to 512 ASCII characters, with no white space")
        if not self.host:  # a socket would take it for every address
            raise StartupError("host: expected an address, such as 127.0.0.1 or 0.0.0.0")
        if self.api_cert_key and not self.api_cert:
            raise StartupError("api_cert_key: it needs api_cert")
        if bool(self.triton_cert) != bool(self.triton_cert_key):
            raise StartupError("triton_cert and triton_cert_key: give both or neither")
        for given in self.lora:
            name, _, source = given.partition("=")
            if fault := lora_name_fault(name, self) if source else "expected NAME=PATH":
                raise StartupError(f"lora: {fault} (given {given!r:.200})")
        if len(self.lora_sources) < len(self.lora):
            raise StartupError("lora: two adapters have the same name")

    @property
    def lora_sources(self) -> dict[str, str]:
        return dict(given.split("=", 1) for given in self.lora)

    @property
    def model_names(self) -> list[str]:
        """What requests may call the base model. Replies have the first."""
        return list(dict.fromkeys([self.served_model_name or self.model, *self.model_alias]))

    @property
    def takes_later_loras(self) -> bool:
        """Whether there is to be room for adapters that `lora` does not name."""
        return bool(self.lora_dir or self.max_lora_rank)

    @property
    def has_lora(self) -> bool:
        return bool(self.lora) or self.takes_later_loras

    @property
    def url_host(self) -> str:
        return f"[{self.host}]" if ":" in self.host else self.host

    @property
    def batch_size(self) -> int:
        """This default, like that of `prefill_tokens`, is a CPU's. Accelerators set their own."""
        return self.max_batch_size or 64

    @property
    def prefill_tokens(self) -> int:
        return self.max_prefill_tokens or 1024

    @property
    def max_requests(self) -> int:
        """How many requests may be running or waiting, over all replicas."""
        return (self.batch_size + self.max_queue) * self.replicas

    @property
    def triton_address(self) -> str:
        return self.triton_url or f"{self.url_host}:{self.grpc_port}"

    @classmethod
    def from_environment(cls, **overrides: Any) -> "Settings":
        """An empty variable counts as unset, because compose files pass unset ones that way."""
        values: dict[str, Any] = {n: os.environ.get(variable_for(n)) for n in cls.__struct_fields__}
        values |= {name: _listed(variable_for(name)) for name in LIST_SETTINGS}
        return build(cls, {k: v for k, v in values.items() if v} | overrides, StartupError)

    def as_environment(self) -> dict[str, str]:
        values = {name: getattr(self, name) for name in self.__struct_fields__}
        values |= {n: json.dumps(values[n]) if values[n] else None for n in LIST_SETTINGS}
        return {variable_for(k): "" if v is None else str(v) for k, v in values.items()}


def sections() -> dict[str, list[Field]]:
    """The settings under their headings."""
    found: dict[str, list[Field]] = {}
    title = ""
    for field in fields_of(Settings):
        title = _SECTIONS.get(field.name, title)
        found.setdefault(title, []).append(field)
    return found


def lora_name_fault(name: str, settings: Settings) -> str | None:
    """What is wrong with an adapter's name. A metric lists names with commas between them."""
    if not re.fullmatch(rf"[\w.:@/+-]{{1,{MAX_LORA_NAME}}}", name):
        return f"a name is 1 to {MAX_LORA_NAME} letters, digits and any of _.:@/+-"
    if name in settings.model_names:
        return "that is the base model's name"
    return None


def _listed(variable: str) -> Any:
    """Reads a variable that holds a JSON list, or items with commas between them."""
    text = os.environ.get(variable, "").strip()
    try:
        return json.loads(text) if text.startswith("[") else re.findall(r"[^,\s][^,]*(?<!\s)", text)
    except ValueError as cause:
        raise StartupError(f"{variable} is not valid JSON: {cause}") from None


def user_path(text: str) -> Path:
    """Expands a leading ~. Path.expanduser would raise for ~draft.png, or a user with no home."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def variable_for(setting: str) -> str:
    return "NEREID_" + setting.upper()


def flag_for(setting: str) -> str:
    return "--" + setting.replace("_", "-")
