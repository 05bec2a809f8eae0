"""Prompts and image embeddings to text."""
