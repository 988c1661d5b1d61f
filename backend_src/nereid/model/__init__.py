"""One decoder, and what turns a checkpoint into it."""
