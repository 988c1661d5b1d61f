"""llama.cpp's files, read as the Hugging Face checkpoints that they were converted from."""
