"""Tensor parallelism. Rank 0 is the engine, and the other ranks repeat what its runner does."""
