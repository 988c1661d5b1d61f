"""The tensors of Triton's vLLM backend, and the config.pbtxt that declares them."""

from nereid.backend.tensors import TensorSpec

TEXT_INPUT = TensorSpec("text_input", "STRING")
SAMPLING_PARAMETERS = TensorSpec("sampling_parameters", "STRING")
STREAM = TensorSpec("stream", "BOOL")
EXCLUDE_INPUT = TensorSpec("exclude_input_in_output", "BOOL")
# Declared only to be refused: over HTTP, an input that is not declared could pass unseen.
UNSUPPORTED = [TensorSpec("image", "STRING", rank=1), TensorSpec("embedding_request", "STRING")]

TEXT_OUTPUT = TensorSpec("text_output", "STRING", rank=1)
ADDITIONAL_OUTPUTS = [
    TensorSpec("finish_reason", "STRING", rank=1),
    TensorSpec("cumulative_logprob", "FP32", rank=1),
    TensorSpec("logprobs", "STRING", rank=1),
    TensorSpec("num_input_tokens", "UINT32"),
    TensorSpec("num_output_tokens", "UINT32", rank=1),
]
RETURN_FLAGS = {
    TensorSpec(f"return_{output.name}", "BOOL"): output for output in ADDITIONAL_OUTPUTS
}


def model_config() -> str:
    optional = [STREAM, SAMPLING_PARAMETERS, EXCLUDE_INPUT, *RETURN_FLAGS, *UNSUPPORTED]
    lines = [
        "# Written by `make generated` from nereid/backend/vllm/config.py.",
        'name: "vllm_model"',
        'backend: "python"',
        "instance_group [ { count: 1 kind: KIND_CPU } ]",
        "model_transaction_policy { decoupled: true }",
        "max_batch_size: 0",
        f"input {{ {TEXT_INPUT.declaration} }}",
        *(f"input {{ {x.declaration} optional: true }}" for x in optional),
        *(f"output {{ {x.declaration} }}" for x in (TEXT_OUTPUT, *ADDITIONAL_OUTPUTS)),
    ]
    return "\n".join(lines) + "\n"
