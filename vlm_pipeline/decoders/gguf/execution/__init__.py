"""Runs the graph: continuous batching, the KV cache and the prefix cache."""
