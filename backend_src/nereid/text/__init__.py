"""Between text and token ids. Nothing here imports torch, so the stubs stay small."""
