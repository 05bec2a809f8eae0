"""Qwen3.5: the encoder of Qwen3-VL without deepstack features."""

from vlm_pipeline.gguf_format.reader import GgufFile
from vlm_pipeline.models.families.base import projector_of
from vlm_pipeline.models.families.qwen3_vl import Qwen3Vl, deepstack_count


class Qwen35(Qwen3Vl):
    name = "Qwen3.5"
    model_types = ("qwen3_5",)
    architectures = ("qwen35",)

    @classmethod
    def recognises(cls, mmproj: GgufFile) -> bool:
        return projector_of(mmproj) == cls.projector and deepstack_count(mmproj) == 0
