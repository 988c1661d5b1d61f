"""Which LoRA adapters a server has, and which of them are in the device's slots."""
