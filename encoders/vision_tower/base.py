"""A vision tower in an mmproj file: its image processor, and the graph that it builds."""

import hashlib
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.encoders.base import Views
from vlm_pipeline.encoders.normalise import Preset
from vlm_pipeline.encoders.vision_tower.layers import Layers
from vlm_pipeline.gguf_format.reader import GgufFile
from vlm_pipeline.images import Rgb
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.runtime.graph import Value


class VisionTower(ABC):
    prefers_questions: ClassVar[bool] = False
    page_prompt: ClassVar[str] = ""
    can_merge: ClassVar[bool] = False
    merges_blank = False

    def __init__(self, file: GgufFile, exact: bool, template: str = "") -> None:
        """With `exact`, pixels equal the publisher's to the last bit, whatever that costs.

        `template` is the decoder's chat template.
        """
        self.template = template
        self.file = file
        self.exact = exact
        mean, std = (self.setting(key, np.ndarray).tolist() for key in ("image_mean", "image_std"))
        self.norm = Preset(tuple(mean), tuple(std))

    def setting(self, key: str, kind: type = int, default: Any = ...) -> Any:
        return self.file.get(f"clip.vision.{key}", kind, default)

    @property
    def fingerprint(self) -> str:
        """Tells encoders apart whatever their precision: norms' weights are float32 in every mmproj."""
        digest = hashlib.sha256()
        for name in sorted(name for name in self.file.tensors if name.endswith(("ln1.weight", "ln2.weight"))):
            digest.update(self.file.tensors[name].floats().tobytes())
        return digest.hexdigest()[:16]

    @property
    def row_width(self) -> int:
        return int(self.setting("projection_dim"))

    @property
    def view_tokens(self) -> int | None:
        """Rows for one view, if all views have one size."""
        return None

    @property
    def export_side(self) -> int:
        """Pixels along the side of the square view that an exported encoder takes."""
        return int(self.setting("image_size"))

    def feeds(self, pixels: NDArray[np.float32]) -> dict[str, NDArray[Any]]:
        """Normalised (3, H, W) pixels to the inputs that `build` declared."""
        return {"pixel": pixels[None]}

    @abstractmethod
    def view(self, rgb: Rgb, options: ImageOptions) -> Views: ...

    @abstractmethod
    def build(self, layers: Layers) -> Value:
        """Declare the inputs and return one view's (tokens, row width) embeddings."""
