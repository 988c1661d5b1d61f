"""Every input and output tensor. The config.pbtxt files and the reference page come from here."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct, inspect, structs

from nereid.declared import Field, fields_of
from nereid.options import EmbeddingOptions, Options, PromptOptions

_NUMPY_TYPES = {
    "BOOL": "bool",
    "UINT8": "uint8",
    "INT32": "int32",
    "UINT32": "uint32",
    "UINT64": "uint64",
    "FP32": "float32",
    "STRING": "object",
}


@dataclass(frozen=True)
class TensorSpec:
    name: str
    type: str
    description: str = ""
    rank: int = 0  # dimensions, besides the batch's

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(_NUMPY_TYPES[self.type])

    @property
    def declaration(self) -> str:
        """The tensor's name, type and shape, as a config.pbtxt writes them."""
        dims = ", ".join(["-1"] * self.rank) or "1"
        return f'name: "{self.name}" data_type: TYPE_{self.type} dims: [ {dims} ]'


class DeliveryOptions(Struct, frozen=True, omit_defaults=True):
    """How a reply is sent, as opposed to how it is decoded."""

    stream: Annotated[bool, Meta(description="Send text as it is made, not one response.")] = False
    exclude_input_in_output: Annotated[
        bool, Meta(description="If false, the text starts with the prompt's.")
    ] = True
    skip_special_tokens: Annotated[
        bool, Meta(description="If false, the text names them, but for the one that ends it.")
    ] = True
    return_num_input_tokens: Annotated[
        bool, Meta(description="Return `num_input_tokens` and `num_cached_tokens`.")
    ] = False
    return_num_output_tokens: Annotated[bool, Meta(description="Return `num_output_tokens`.")] = (
        False
    )
    return_weights_version: Annotated[bool, Meta(description="Return `weights_version`.")] = False
    return_details: Annotated[
        bool, Meta(description="Return the details and the prompt's counts in the last response.")
    ] = False
    compact_stream: Annotated[
        bool,
        Meta(description="Send the prompt's counts and `weights_version` once, and no index of 0."),
    ] = False

    def after_first_response(self) -> "DeliveryOptions":
        if not self.compact_stream:
            return self
        return structs.replace(self, return_num_input_tokens=False, return_weights_version=False)


def _tensor_for(field: Field) -> TensorSpec:
    if isinstance(field.type, inspect.BytesType):
        return TensorSpec(field.name, "FP32", field.description, rank=2)
    names = {inspect.BoolType: "BOOL", inspect.IntType: "INT32", inspect.FloatType: "FP32"}
    kind = "UINT64" if field.name == "seed" else names.get(type(field.item_type), "STRING")
    return TensorSpec(
        field.name, kind, field.description, rank=int(field.item_type is not field.type)
    )


TEXT_INPUT = TensorSpec(
    "text_input", "STRING", "A plain prompt. In `conversation`, a user's message."
)
MESSAGES = TensorSpec(
    "messages", "STRING", "JSON chat messages, rendered with the model's template."
)
PROMPT_OPTIONS = [_tensor_for(field) for field in fields_of(PromptOptions)]
INPUT_IDS = TensorSpec("input_ids", "INT32", "A prompt as tokens. Not in `conversation`.", rank=1)
IMAGES = TensorSpec(
    "images", "STRING", "Each a file's bytes or a data URL; see [images](images.md).", rank=1
)

COMPLETED_TURNS = TensorSpec(
    "completed_turns", "INT32", "In `conversation`: first drop any later turns from the history."
)
# From preprocessing, for a turn. An error travels on, so that the turn's START or END still acts.
NEW_MESSAGES = replace(MESSAGES, name="new_messages")
REFUSAL = TensorSpec("refusal", "STRING")

# A generator's response to postprocessing: one packed tensor, since each tensor costs CPU time.
CHUNK = TensorSpec("chunk", "UINT8", rank=1)
TOKEN_IDS = replace(INPUT_IDS, name="token_ids")

# What preprocessing tells of the model, as JSON, when one of them is the only output asked for.
MODEL_CARD = TensorSpec("model_card", "STRING")
VOCABULARY = TensorSpec("vocabulary", "STRING")

OLDER_NAMES = {"min_length": "min_tokens", "random_seed": "seed"}

PAD_ID = TensorSpec("pad_id", "INT32", "Ignored. Clients send it unasked.")

_CURRENT = {
    field.name: _tensor_for(field) for field in fields_of(Options) + fields_of(DeliveryOptions)
}
DEADLINE = _CURRENT["deadline_ms"]
PARAMETERS = [
    *_CURRENT.values(),
    *(
        TensorSpec(old, _CURRENT[new].type, f"The older name of `{new}`.")
        for old, new in OLDER_NAMES.items()
    ),
    PAD_ID,
]

WEIGHTS_VERSION = TensorSpec("weights_version", "INT32", "Of the weights that made it.")
TEXT_OUTPUT = TensorSpec("text_output", "STRING", "This response's new text.")
TOKEN_OUTPUTS = [
    TensorSpec("output_ids", "INT32", "This response's new tokens, with a closing EOS.", rank=1),
    TensorSpec("finish_reason", "STRING", "`length`, `eos` or `stop`, when the sequence ends."),
    TensorSpec("sequence_index", "INT32", "Which sequence. The best beam is 0."),
    TensorSpec("sequence_length", "INT32", "The length of `output_ids`. Only when not streaming."),
    TensorSpec("beam_score", "FP32", "A finished beam's score."),
    TensorSpec("output_log_probs", "FP32", "One for each of `output_ids`.", rank=1),
    TensorSpec("cum_log_probs", "FP32", "Their sum over the sequence so far."),
    TensorSpec("top_ids", "INT32", "For each of `output_ids`, the likeliest tokens.", rank=2),
    TensorSpec("top_log_probs", "FP32", "Their log probabilities.", rank=2),
    TensorSpec("prompt_ids", "INT32", "The prompt's tokens, in the first response.", rank=1),
    TensorSpec("prompt_log_probs", "FP32", "One for each. The first has none, and gets 0.", rank=1),
    TensorSpec(
        "prompt_top_ids", "INT32", "For each, the likeliest tokens. The first gets -1.", rank=2
    ),
    TensorSpec("prompt_top_log_probs", "FP32", "Their log probabilities.", rank=2),
    TensorSpec("num_input_tokens", "INT32", "The prompt's tokens, after any truncation."),
    TensorSpec("num_cached_tokens", "INT32", "How many of them came from the prefix cache."),
    TensorSpec("num_output_tokens", "INT32", "This response's tokens."),
    WEIGHTS_VERSION,
    TensorSpec("starts_in_thought", "BOOL", "In the first response, if the prompt opens one."),
    TensorSpec("used_seed", "UINT64", "A detail: the seed, which repeats this reply."),
    TensorSpec("queue_ms", "FP32", "A detail: from reaching the engine to the first step."),
    TensorSpec("first_token_ms", "FP32", "A detail: from reaching the engine to the first token."),
    TensorSpec("total_ms", "FP32", "A detail: from reaching the engine to the last token."),
    TensorSpec("num_steps", "INT32", "A detail: steps that chose tokens, summed over sequences."),
    TensorSpec("num_drafted_tokens", "INT32", "A detail: draft tokens that were verified."),
    TensorSpec("num_accepted_tokens", "INT32", "A detail: how many of them were right."),
]
OUTPUTS = [TEXT_OUTPUT, *TOKEN_OUTPUTS]

EMBEDDING_OPTIONS = [_tensor_for(field) for field in fields_of(EmbeddingOptions)]
EMBEDDING_INPUTS = [TEXT_INPUT, MESSAGES, INPUT_IDS, *PROMPT_OPTIONS, *EMBEDDING_OPTIONS]
EMBEDDING = TensorSpec("embedding", "FP32", "The final hidden states, pooled.", rank=1)
EMBEDDING_OUTPUTS = [
    EMBEDDING,
    TensorSpec("num_input_tokens", "INT32", "The text's tokens, after any truncation."),
    WEIGHTS_VERSION,
]

CHECKPOINT = TensorSpec("checkpoint", "STRING")
LORA_NAME = _CURRENT["lora_name"]
LORA_PATH = TensorSpec("lora_path", "STRING")
LOAD_INPLACE = TensorSpec("load_inplace", "BOOL")
UNLOAD = TensorSpec("unload", "BOOL")
UPDATE_INPUTS = [CHECKPOINT, LORA_NAME, LORA_PATH, LOAD_INPLACE, UNLOAD]
