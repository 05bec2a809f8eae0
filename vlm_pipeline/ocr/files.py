"""The names of the text reader's files in its folder."""

DETECTION, RECOGNITION, CHARACTERS = "detection.onnx", "recognition.onnx", "characters.json"
