"""The Gradio page of `vlm ui`."""
