"""Images in prompts: where their tokens lie, and the encoding of their features."""
