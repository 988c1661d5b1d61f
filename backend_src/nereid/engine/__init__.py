"""Continuous batching over paged KV: schedule, run, advance."""
