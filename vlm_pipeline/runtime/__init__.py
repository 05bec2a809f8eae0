"""ONNX Runtime and file plumbing that encoders and decoders share."""
