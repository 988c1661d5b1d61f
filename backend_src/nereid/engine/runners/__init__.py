"""Runners take a step's segments to a device, and own the KV memory there."""
