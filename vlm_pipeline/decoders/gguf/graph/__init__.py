"""Compiles a GGUF file into an ONNX graph."""
