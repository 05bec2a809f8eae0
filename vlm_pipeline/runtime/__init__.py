"""What encoders and decoders share: ONNX Runtime sessions, devices and child processes."""
