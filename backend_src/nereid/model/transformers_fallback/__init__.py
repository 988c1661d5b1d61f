"""Runs an architecture that is not built in, with transformers' modules and our KV cache."""
