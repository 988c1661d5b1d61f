"""The text of each config.pbtxt. `make generated` writes them, and a test compares them."""

from nereid.backend import tensors as t
from nereid.backend.tensors import TensorSpec

# Triton's limits on sequences are above any that the settings allow for conversations, so Nereid's
# are met first. Triton's idle clock runs during generation, and a request that finds no slot waits
# silently.
SEQUENCE_IDLE_SECONDS = 3600
SEQUENCE_SLOTS = 32768
MAX_TEXTS = 256  # to embed in one request

HEADER = "# Written by `make generated` from nereid/backend/configs.py."
DECOUPLED = "model_transaction_policy { decoupled: true }"
SEQUENCE_BATCHING = f"""sequence_batching {{
  max_sequence_idle_microseconds: {SEQUENCE_IDLE_SECONDS * 1_000_000}
  oldest {{ max_candidate_sequences: {SEQUENCE_SLOTS} }}
}}"""


def model_configs() -> dict[str, str]:
    prompt = [t.TEXT_INPUT, t.MESSAGES, *t.PROMPT_OPTIONS]
    generated = [*t.TOKEN_OUTPUTS, t.CHUNK]
    postprocess = _step("postprocessing", _same([t.CHUNK]), _same(t.OUTPUTS))
    # preprocessing reads no parameters. They are its inputs because Triton refuses a step with no
    # inputs, in words that would not tell a client that it forgot the prompt.
    parameters = _same([tensor for tensor in t.PARAMETERS if not tensor.rank])
    tokenized = {t.INPUT_IDS: t.TOKEN_IDS}  # between the steps it needs a name of its own
    ensemble_steps = [
        _step("preprocessing", _same([*prompt, t.INPUT_IDS, t.IMAGES]) | parameters, tokenized),
        _step("generator", tokenized | _same([t.IMAGES, *t.PARAMETERS]), _same([t.CHUNK])),
        postprocess,
    ]
    turn_inputs = {t.MESSAGES: t.NEW_MESSAGES} | _same(
        [t.REFUSAL, t.COMPLETED_TURNS, t.IMAGES, *t.PROMPT_OPTIONS, *t.PARAMETERS]
    )
    conversation_steps = [
        _step("preprocessing", _same(prompt) | parameters, _same([t.NEW_MESSAGES, t.REFUSAL])),
        _step("sequence_generator", turn_inputs, _same([t.CHUNK])),
        postprocess,
    ]
    embeds = t.EMBEDDING_INPUTS, t.EMBEDDING_OUTPUTS
    models = {
        "preprocessing": _python(
            [*prompt, t.INPUT_IDS, t.IMAGES, *parameters],
            [t.INPUT_IDS, t.NEW_MESSAGES, t.REFUSAL, t.MODEL_CARD, t.VOCABULARY],
        ),
        "generator": _python([t.INPUT_IDS, t.IMAGES, *t.PARAMETERS], generated, DECOUPLED),
        "sequence_generator": _python(list(turn_inputs), generated, DECOUPLED, SEQUENCE_BATCHING),
        "postprocessing": _python(
            [t.CHUNK, t.TOKEN_IDS],
            t.OUTPUTS,
            "# Add no dynamic batcher: it hides cancellations, and has corrupted Triton's heap.",
            DECOUPLED,
        ),
        "embedder": _python(*embeds, batch=MAX_TEXTS),
        "update_weights": _python(t.UPDATE_INPUTS, [t.WEIGHTS_VERSION]),
        "ensemble": _ensemble(
            [*prompt, t.INPUT_IDS, t.IMAGES, *t.PARAMETERS], t.OUTPUTS, ensemble_steps
        ),
        "conversation": _ensemble(
            [*prompt, t.COMPLETED_TURNS, t.IMAGES, *t.PARAMETERS], t.OUTPUTS, conversation_steps
        ),
        "embedding": _ensemble(*embeds, [_step("embedder", *map(_same, embeds))], MAX_TEXTS),
    }
    return {name: f'{HEADER}\nname: "{name}"\n{body}\n' for name, body in models.items()}


def _python(
    inputs: list[TensorSpec], outputs: list[TensorSpec], *extra: str, batch: int = 1
) -> str:
    return "\n".join(
        [
            'backend: "python"',
            "# One instance, or chunks and turns would be reordered. Only `nereid serve` adds any.",
            "instance_group [ { count: 1 kind: KIND_CPU } ]",
            *extra,
            _signature(inputs, outputs, batch),
        ]
    )


def _ensemble(
    inputs: list[TensorSpec], outputs: list[TensorSpec], steps: list[str], batch: int = 1
) -> str:
    scheduling = "\n".join(["ensemble_scheduling {", *steps, "}"])
    return "\n".join(['platform: "ensemble"', _signature(inputs, outputs, batch), scheduling])


def _signature(inputs: list[TensorSpec], outputs: list[TensorSpec], batch: int) -> str:
    return "\n".join(
        [
            f"max_batch_size: {batch}",
            *(f"input {{ {x.declaration} optional: true }}" for x in inputs),
            *(f"output {{ {x.declaration} }}" for x in outputs),
        ]
    )


def _step(
    model: str, inputs: dict[TensorSpec, TensorSpec], outputs: dict[TensorSpec, TensorSpec]
) -> str:
    maps = [
        f'    {kind}_map {{ key: "{own.name}" value: "{shared.name}" }}'
        for kind, mapping in (("input", inputs), ("output", outputs))
        for own, shared in mapping.items()
    ]
    return "\n".join(
        ["  step {", f'    model_name: "{model}"', "    model_version: -1", *maps, "  }"]
    )


def _same(tensors: list[TensorSpec]) -> dict[TensorSpec, TensorSpec]:
    return {tensor: tensor for tensor in tensors}
