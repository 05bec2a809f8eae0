"""The HTTP API behind `vlm serve`."""
