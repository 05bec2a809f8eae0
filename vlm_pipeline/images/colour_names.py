"""Common names for colours."""

import colorsys
from collections.abc import Iterable

BLACK_BELOW = 32  # of 255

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
