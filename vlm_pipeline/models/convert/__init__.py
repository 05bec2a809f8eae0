"""Hugging Face checkpoints to GGUF files, without PyTorch."""
