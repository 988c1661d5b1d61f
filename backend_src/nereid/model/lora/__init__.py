"""LoRA adapters: PEFT's files, and the slots beside the model's matrices that hold them."""
