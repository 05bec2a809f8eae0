"""What is compared with transformers, shared by the recorder and the tests."""

import hashlib
from pathlib import Path

import numpy as np

EXPECTED = Path(__file__).with_name("expected.json")
CHECKPOINT = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What is shown here? Count to 12."
SIZES = [
    (1, 1), (64, 48), (512, 512), (640, 427), (427, 640),
    (1025, 513), (1920, 1080), (333, 1999), (3000, 7), (4032, 3024),
]  # fmt: skip
ANSWER_TOKENS = 24
ANSWERS = [
    (["astronaut.png"], "low", "Describe this image."),
    (["chart.png"], "low", "Which bar is the tallest?"),
    (["chelsea.png"], "low", "Describe this image."),
    (["coffee.png"], "low", "What is on the table?"),
    (["receipt.png"], "low", "What is the total?"),
    (["rocket.jpg"], "low", "What is happening?"),
    (["text.png"], "low", "What is written here?"),
    (["text.png"], "high", "Describe this image."),
    (["chelsea.png", "coffee.png"], "low", "Describe both images."),
    ([], "low", "Name three colours."),
]


def pattern(width, height):
    """Sharp, coloured and asymmetric, so that any change of filter, order or crop shows."""
    y, x = np.indices((height, width), dtype=np.int32)
    return np.stack([x * 7 + y, (x // 9 + y // 5) % 2 * 255, x ^ y], axis=-1).astype(np.uint8)


def digest(array):
    return hashlib.sha256(np.ascontiguousarray(array).tobytes()).hexdigest()[:16]
