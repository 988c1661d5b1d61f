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
    def declare(x: Tensor) -> str:
        return f'name: "{x.name}" data_type: TYPE_{x.type} dims: [ {-1 if x.rank else 1} ]'

    optional = [STREAM, SAMPLING_PARAMETERS, EXCLUDE_INPUT, *ASKS_FOR, *UNSUPPORTED]
    lines = [
        "# Written by `make generated` from nereid/backend/vllm/config.py.",
        'name: "vllm_model"',
        'backend: "python"',
        "instance_group [ { count: 1 kind: KIND_CPU } ]",
        "model_transaction_policy { decoupled: true }",
        "max_batch_size: 0",
        f"input {{ {declare(TEXT_INPUT)} }}",
        *(f"input {{ {declare(x)} optional: true }}" for x in optional),
        *(f"output {{ {declare(x)} }}" for x in (TEXT_OUTPUT, *FURTHER_OUTPUTS)),
    ]
    return "\n".join(lines) + "\n"
