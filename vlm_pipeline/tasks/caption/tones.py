"""What a caption can say of a picture's light and colours from its pixels alone."""

from collections import Counter

import numpy as np

from vlm_pipeline.images import Rgb
from vlm_pipeline.images.colour_names import colour_name
from vlm_pipeline.tasks.caption.sentences import listed

DARK_BELOW, BRIGHT_ABOVE = 70, 175  # the mean of the strongest channel, of 255
MIN_SHARE = 0.12  # of the pixels, for a colour to be named

_SAMPLES = 24  # along each side


def is_greyscale(rgb: Rgb) -> bool:
    return bool(np.quantile(np.ptp(rgb[::8, ::8], axis=2), 0.998) < 8)


def tones_sentence(rgb: Rgb) -> str:
    if is_greyscale(rgb):
        return "The picture is in black and white."
    sample = rgb[:: max(len(rgb) // _SAMPLES, 1), :: max(rgb.shape[1] // _SAMPLES, 1)].reshape(-1, 3)
    (first, _), *others = Counter(map(colour_name, sample.tolist())).most_common(3)
    colours = listed([first, *(name for name, count in others if count >= MIN_SHARE * len(sample))])
    light = sample.max(axis=1).mean()
    if DARK_BELOW <= light <= BRIGHT_ABOVE:
        return f"The picture has mostly {colours} tones."
    return f"The picture is {'dark' if light < DARK_BELOW else 'bright'}, with mostly {colours} tones."
