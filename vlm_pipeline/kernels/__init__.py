"""CPU kernels, as ONNX Runtime operators. docs/engine.md gives the method."""
