"""Reads folders that come quantized. Each module's tensors are joined into one, its `.weight`."""
