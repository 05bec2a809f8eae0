"""Pixels to embeddings. Knows no decoder, prompt or UI."""
