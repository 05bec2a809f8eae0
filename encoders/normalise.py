"""Bytes to the floats that an encoder was trained on."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.options.image import ImageOptions, NormName


@dataclass(frozen=True, slots=True)
class Preset:
    """Channel means and deviations on a 0 to 1 scale."""

    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    def normalise(self, rgb: NDArray[np.uint8]) -> NDArray[np.float32]:
        """(H, W, 3) bytes -> (3, H, W) floats."""
        planes = rgb.transpose(2, 0, 1).astype(np.float32, order="C")
        for plane, mean, std in zip(planes, self.mean, self.std, strict=True):
            plane -= 255 * mean
            plane /= 255 * std
        return planes


PRESETS: dict[NormName, Preset] = {
    "imagenet": Preset((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "clip": Preset((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
    "siglip": Preset((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
    "divide_255": Preset((0, 0, 0), (1, 1, 1)),
    "divide_128_sub_1": Preset((128 / 255,) * 3, (128 / 255,) * 3),
}


def choose_preset(options: ImageOptions, trained: Preset) -> Preset:
    if options.norm_mean and options.norm_std:
        return Preset(options.norm_mean, options.norm_std)
    return PRESETS[options.norm] if options.norm else trained
