"""GGUF files compiled into graphs for ONNX Runtime."""
