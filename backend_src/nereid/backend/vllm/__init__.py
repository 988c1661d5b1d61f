"""`vllm_model`: the tensors of Triton's vLLM backend, on Nereid's engine."""
