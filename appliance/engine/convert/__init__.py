"""Safetensors checkpoints to GGUF, without PyTorch. `python -m` runs it as a one-shot worker."""
