"""Matrix multiplication with GGUF weights, which stay in their stored precision."""
