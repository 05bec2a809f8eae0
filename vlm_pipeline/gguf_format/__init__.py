"""Reads and writes GGUF files."""

import numpy as np

Floats = np.typing.NDArray[np.float32]
