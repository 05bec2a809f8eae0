"""A vision transformer's layers, compiled into an ONNX graph in float32 or int8."""
