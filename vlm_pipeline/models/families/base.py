"""What a model family provides."""

import hashlib
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.decoders.gguf.file import GgufFile
from vlm_pipeline.encoders.base import Rgb, Views
from vlm_pipeline.encoders.normalise import Preset
from vlm_pipeline.models.convert.checkpoint import Checkpoint
from vlm_pipeline.models.convert.writer import Contents
from vlm_pipeline.models.graphs.layers import Layers
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.runtime.graph import Value


def projector_of(mmproj: GgufFile) -> str | None:
    named = mmproj.get("clip.projector_type", str, None) or mmproj.get("clip.vision.projector_type", str, None)
    return str(named) if named else None


class Family(ABC):
    """A checkpoint is converted to an mmproj, and everything else is read from that: one path for both."""

    name: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]]  # in a checkpoint's config.json
    projector: ClassVar[str]  # in an mmproj
    architectures: ClassVar[tuple[str, ...]]  # of the decoders that it pairs with

    def __init__(self, file: GgufFile, exact: bool, template: str = "") -> None:
        """With `exact`, pixels equal the publisher's to the last bit, whatever that costs.

        `template` is the decoder's chat template.
        """
        self.template = template
        self.file = file
        self.exact = exact
        mean, std = (self.setting(key, np.ndarray).tolist() for key in ("image_mean", "image_std"))
        self.norm = Preset(tuple(mean), tuple(std))

    @classmethod
    def recognises(cls, mmproj: GgufFile) -> bool:
        return projector_of(mmproj) == cls.projector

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

    @classmethod
    def metadata(cls, checkpoint: Checkpoint, settings: dict[str, Any]) -> dict[str, Any]:
        """What every mmproj holds, with `settings` under clip.vision."""
        processor = checkpoint.image_processor()
        norm = {key: [float(value) for value in processor[key]] for key in ("image_mean", "image_std")}
        return {
            "general.architecture": "clip",
            "general.type": "mmproj",
            "clip.has_vision_encoder": True,
            "clip.projector_type": cls.projector,
            **{f"clip.vision.{key}": value for key, value in (settings | norm).items()},
        }

    @classmethod
    @abstractmethod
    def convert(cls, checkpoint: Checkpoint) -> Contents:
        """The checkpoint's encoder, under llama.cpp's names."""

    @abstractmethod
    def view(self, rgb: Rgb, options: ImageOptions) -> Views: ...

    @abstractmethod
    def build(self, layers: Layers) -> Value:
        """Declare the inputs and return one view's (tokens, row width) embeddings."""
