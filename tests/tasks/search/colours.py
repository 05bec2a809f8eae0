"""A search model that knows three colours."""

import numpy as np

from tests.scripted import scripted_pipeline
from vlm_pipeline.decoders.text_tower import TextTower


class ColourWords(TextTower):
    def __init__(self):
        self.context_length = 64

    def forward(self, prompt, output):
        return np.array([[name in prompt.content for name in ("red", "green", "blue")]], np.float32) + 1e-3

    def close(self):
        pass


def colour_pipeline():
    pipeline = scripted_pipeline()
    pipeline.decoder = ColourWords()
    return pipeline
