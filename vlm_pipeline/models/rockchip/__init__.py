"""Loads .rkllm models, and encoders exported for them."""
