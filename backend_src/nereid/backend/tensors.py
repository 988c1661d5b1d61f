"""Every input and output tensor. The config.pbtxt files and the reference page come from here."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from msgspec import Meta, Struct, inspect

from nereid.declared import fields_of
from nereid.options import Options


@dataclass(frozen=True)
class Tensor:
    name: str
    type: str
    description: str = ""
    is_list: bool = False


class Delivery(Struct, frozen=True):
    """How a reply is sent, as opposed to how it is decoded."""

    stream: Annotated[bool, Meta(description="Send text as it is made, not one response.")] = False
    exclude_input_in_output: Annotated[
        bool, Meta(description="If false, the text starts with the prompt's.")
    ] = True
    return_num_input_tokens: Annotated[
        bool, Meta(description="Return `num_input_tokens` and `num_cached_tokens`.")
    ] = False
    return_num_output_tokens: Annotated[bool, Meta(description="Return `num_output_tokens`.")] = (
        False
    )


def _tensors_for(struct: type[Struct]) -> list[Tensor]:
    types = {
        inspect.BoolType: "BOOL",
        inspect.IntType: "INT32",
        inspect.FloatType: "FP32",
        inspect.VarTupleType: "STRING",
    }
    return [
        Tensor(
            field.name,
            "UINT64" if field.name == "seed" else types[type(field.type)],
            field.description,
            is_list=isinstance(field.type, inspect.VarTupleType),
        )
        for field in fields_of(struct)
    ]


TEXT_INPUT = Tensor("text_input", "STRING", "A plain prompt. In `conversation`, a user's message.")
MESSAGES = Tensor("messages", "STRING", "JSON chat messages, rendered with the model's template.")
TRUNCATE = Tensor("truncate", "INT32", "Keep only the prompt's last n tokens, and its BOS.")
INPUT_IDS = Tensor("input_ids", "INT32", is_list=True)

# What `conversation` calls the prompt's tensors, which is how `preprocessing` knows a turn.
TURN_TEXT = replace(TEXT_INPUT, name="turn_text")
TURN_MESSAGES = replace(MESSAGES, name="turn_messages")
NEW_MESSAGES = replace(MESSAGES, name="new_messages")

# A generator's response to postprocessing: one packed tensor, since each tensor costs CPU time.
CHUNK = Tensor("chunk", "UINT8", is_list=True)
TOKEN_IDS = replace(INPUT_IDS, name="token_ids")

OLDER_NAMES = {"min_length": "min_tokens", "random_seed": "seed"}

# Clients send these unasked, so each is accepted with the value that changes nothing. None: any.
NEUTRAL_ONLY: dict[Tensor, Any] = {
    Tensor("beam_width", "INT32"): 1,
    Tensor("num_return_sequences", "INT32"): 1,
    Tensor("length_penalty", "FP32"): None,
    Tensor("pad_id", "INT32"): None,
    Tensor("min_p", "FP32"): 0,
    Tensor("typical_p", "FP32"): 1,
    Tensor("epsilon_cutoff", "FP32"): 0,
    Tensor("eta_cutoff", "FP32"): 0,
    Tensor("bad_words", "STRING", is_list=True): "",
    Tensor("embedding_bias_words", "STRING", is_list=True): "",
    Tensor("embedding_bias_weights", "FP32", is_list=True): 0,
    Tensor("guided_decoding_guide_type", "STRING"): "",
    Tensor("guided_decoding_guide", "STRING"): "",
}

_CURRENT = {tensor.name: tensor for tensor in _tensors_for(Options) + _tensors_for(Delivery)}
PARAMETERS = [
    *_CURRENT.values(),
    *(
        Tensor(old, _CURRENT[new].type, f"The older name of `{new}`.")
        for old, new in OLDER_NAMES.items()
    ),
    *NEUTRAL_ONLY,
]

TEXT_OUTPUT = Tensor("text_output", "STRING", "This response's new text.")
TOKEN_OUTPUTS = [
    Tensor("output_ids", "INT32", "This response's new tokens, with a closing EOS.", is_list=True),
    Tensor("finish_reason", "STRING", "`length`, `eos` or `stop`. Only in the last response."),
    Tensor("sequence_index", "INT32", "Always 0."),
    Tensor("sequence_length", "INT32", "The length of `output_ids`. Only when not streaming."),
    Tensor("output_log_probs", "FP32", "One for each of `output_ids`.", is_list=True),
    Tensor("cum_log_probs", "FP32", "Their sum over the reply so far."),
    Tensor("num_input_tokens", "INT32", "The prompt's tokens, after any truncation."),
    Tensor("num_cached_tokens", "INT32", "How many of them came from the prefix cache."),
    Tensor("num_output_tokens", "INT32", "This response's tokens."),
]
OUTPUTS = [TEXT_OUTPUT, *TOKEN_OUTPUTS]
