"""ONNX Runtime operators that are written in Python and turned into machine code by llvmlite."""
