"""`vlm doctor` and `vlm bench`."""
