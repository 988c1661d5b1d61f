"""The few operations that a decoder is made of: a reference in plain torch, and tuned ones."""
