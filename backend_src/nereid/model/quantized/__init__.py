"""Reads folders that come quantized. Each module's tensors become one `Stored`, its `.weight`."""
