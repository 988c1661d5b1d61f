"""The tensors of Triton's vLLM backend, and the config.pbtxt that declares them."""

from nereid.backend.tensors import Tensor

TEXT_INPUT = Tensor("text_input", "STRING")
SAMPLING_PARAMETERS = Tensor("sampling_parameters", "STRING")
STREAM = Tensor("stream", "BOOL")
EXCLUDE_INPUT = Tensor("exclude_input_in_output", "BOOL")
# Declared only to be refused: over HTTP, one that is not declared could pass unseen.
UNSUPPORTED = [Tensor("image", "STRING", rank=1), Tensor("embedding_request", "STRING")]

TEXT_OUTPUT = Tensor("text_output", "STRING", rank=1)
FURTHER_OUTPUTS = [
    Tensor("finish_reason", "STRING", rank=1),
    Tensor("cumulative_logprob", "FP32", rank=1),
    Tensor("logprobs", "STRING", rank=1),
    Tensor("num_input_tokens", "UINT32"),
    Tensor("num_output_tokens", "UINT32", rank=1),
]
ASKS_FOR = {Tensor(f"return_{output.name}", "BOOL"): output for output in FURTHER_OUTPUTS}


def model_config() -> str:
    optional = [STREAM, SAMPLING_PARAMETERS, EXCLUDE_INPUT, *ASKS_FOR, *UNSUPPORTED]
    lines = [
        "# Written by `make generated` from nereid/backend/vllm/config.py.",
        'name: "vllm_model"',
        'backend: "python"',
        "instance_group [ { count: 1 kind: KIND_CPU } ]",
        "model_transaction_policy { decoupled: true }",
        "max_batch_size: 0",
        f"input {{ {TEXT_INPUT.declaration} }}",
        *(f"input {{ {x.declaration} optional: true }}" for x in optional),
        *(f"output {{ {x.declaration} }}" for x in (TEXT_OUTPUT, *FURTHER_OUTPUTS)),
    ]
    return "\n".join(lines) + "\n"
