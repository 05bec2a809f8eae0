"""How images are shown to the model, and which pages and frames."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vlm_pipeline.errors import InputError
from vlm_pipeline.options.fields import Options, option

Detail = Literal["auto", "low", "high"]
Fit = Literal["letterbox", "stretch"]
NormName = Literal["imagenet", "clip", "siglip", "divide_255", "divide_128_sub_1"]

GREY = (128, 128, 128)


@dataclass(frozen=True, kw_only=True)
class ImageOptions(Options):
    detail: Detail = option("auto", "low: one view. high: the publisher's tiling. auto: chosen per image.")
    max_image_tokens: int | None = option(None, "Spend at most this many tokens on one image.", low=1)
    fit: Fit | None = option(None, "How to reach the encoder's shape. Default: as the model was trained.")
    image_background: tuple[int, int, int] | None = option(
        None, "Colour of the letterbox bars. Default: 128,128,128.", metavar="R,G,B"
    )
    norm: NormName | None = option(None, "Normalisation preset. Default: as the model was trained.")
    norm_mean: tuple[float, float, float] | None = option(
        None, "Channel means on a 0 to 1 scale, in place of [[norm]].", metavar="R,G,B"
    )
    norm_std: tuple[float, float, float] | None = option(
        None, "Channel deviations on a 0 to 1 scale, in place of [[norm]].", metavar="R,G,B"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.image_background is not None:
            colour = _triple("image_background", self.image_background, 0, 255)
            self._store("image_background", tuple(round(channel) for channel in colour))
        if (self.norm_mean is None) != (self.norm_std is None):
            raise InputError("[[norm_mean]] and [[norm_std]] go together. Give both, or use [[norm]].")
        if self.norm_mean is not None and self.norm_std is not None:
            if self.norm is not None:
                raise InputError("[[norm]] and [[norm_mean]] both set the normalisation. Give only one.")
            self._store("norm_mean", _triple("norm_mean", self.norm_mean, 0, 1))
            self._store("norm_std", _triple("norm_std", self.norm_std, 0.001, 1))


def _triple(name: str, value: str | Sequence[float], low: float, high: float) -> tuple[float, ...]:
    try:
        numbers = tuple(float(part) for part in (value.split(",") if isinstance(value, str) else value))
    except (TypeError, ValueError):
        numbers = (math.nan,)
    if len(numbers) != 3 or not all(low <= number <= high for number in numbers):
        raise InputError(f"[[{name}]] cannot be {value!r}. Give R,G,B: three numbers from {low} to {high}.")
    return numbers


DEFAULT_FRAMES = 8
DEFAULT_QUESTION = "Describe this image."


@dataclass(frozen=True, kw_only=True)
class AttachmentOptions(Options):
    pages: str | None = option(None, "Pages of a PDF or TIFF, such as 1-3,5. Default: all.", also=int)
    video: Path | None = option(None, "A video, of which frames from each scene are shown.")
    frames: int | None = option(None, f"The most frames of the video to show. Default: {DEFAULT_FRAMES}.", low=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.video and self.video.parts[:1] in [("http:",), ("https:",)]:
            raise InputError("[[video]] reads local files only. Download it first.")

    def check_frames(self) -> None:
        """Call it once the video is known: on a command line that may be among the arguments."""
        if self.frames and self.video is None:
            raise InputError("[[frames]] samples a video, and none was given. Add [[video]].")
