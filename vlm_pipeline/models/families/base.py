"""What a model family provides."""

from abc import abstractmethod
from typing import Any, ClassVar

from vlm_pipeline.encoders.vision_tower.base import VisionTower
from vlm_pipeline.gguf_format.reader import GgufFile
from vlm_pipeline.models.convert.checkpoint import Checkpoint
from vlm_pipeline.models.convert.tensors import Contents


def projector_of(mmproj: GgufFile) -> str | None:
    named = mmproj.get("clip.projector_type", str, None) or mmproj.get("clip.vision.projector_type", str, None)
    return str(named) if named else None


class Family(VisionTower):
    """A checkpoint is converted to an mmproj, and everything else is read from that: one path for both."""

    name: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]]  # in a checkpoint's config.json
    projector: ClassVar[str]  # in an mmproj
    architectures: ClassVar[tuple[str, ...]]  # of the decoders that it pairs with

    @classmethod
    def recognises(cls, mmproj: GgufFile) -> bool:
        return projector_of(mmproj) == cls.projector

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
