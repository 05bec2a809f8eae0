"""Common names for colours."""

import colorsys
from collections import Counter
from collections.abc import Iterable

import numpy as np

from vlm_pipeline.images import Rgb

BLACK_BELOW = 32  # of 255
MAIN_SHARE, MAIN_SHARES = 0.12, 0.6  # of a picture: the least for one main colour, and for all of them together

_HUES = {12: "red", 45: "orange", 70: "yellow", 165: "green", 260: "blue", 300: "purple", 345: "pink", 360: "red"}


def colour_name(rgb: Iterable[float]) -> str:
    """Name a colour whose channels run from 0 to 255. Spellings are American, like those of the models."""
    hue, saturation, value = colorsys.rgb_to_hsv(*rgb)
    if value < BLACK_BELOW:
        return "black"
    if saturation < 0.15 or saturation * value < 16:
        return "white" if value > 215 else "gray"
    name = next(name for end, name in _HUES.items() if 360 * hue <= end)
    if name in ("orange", "yellow") and saturation < 0.4 and value >= 150:
        return "beige"
    is_dull = (name == "orange" and value < 190) or (name == "red" and value < 150 and saturation < 0.5)
    return "brown" if is_dull else "green" if name == "yellow" and value < 150 else name


def main_colours(sample: Rgb) -> list[str]:
    """Name up to three colours that fill much of a few thousand pixels, commonest first. Plain bars do not count."""
    rows, columns = (np.ptp(sample, axis=axis).any(axis=1) for axis in (1, 0))
    counts = Counter(map(colour_name, sample[rows][:, columns].reshape(-1, 3).tolist()))
    main = {name: count for name, count in counts.most_common(3) if count >= MAIN_SHARE * counts.total()}
    return list(main) if sum(main.values()) >= MAIN_SHARES * counts.total() else []
