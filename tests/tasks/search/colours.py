"""A search model that knows three colours."""

import numpy as np

from tests.scripted import scripted_pipeline
from vlm_pipeline.embedder import Embedder


class ColourWords:
    context_length = 64

    def encode(self, text):
        return np.array([[name in text for name in ("red", "green", "blue")]], np.float32) + 1e-3

    def close(self):
        pass


def colour_embedder():
    return Embedder("colours", ColourWords(), scripted_pipeline().vision)
