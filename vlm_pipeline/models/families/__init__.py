"""The vision model families."""

from vlm_pipeline.errors import ModelError
from vlm_pipeline.gguf_format.reader import GgufFile
from vlm_pipeline.models.families.base import Family, projector_of
from vlm_pipeline.models.families.internvl import InternVl
from vlm_pipeline.models.families.qwen2_5_vl import Qwen25Vl
from vlm_pipeline.models.families.qwen3_5 import Qwen35
from vlm_pipeline.models.families.qwen3_vl import Qwen3Vl
from vlm_pipeline.models.families.siglip import Siglip
from vlm_pipeline.models.families.smolvlm import SmolVlm

FAMILIES: tuple[type[Family], ...] = (SmolVlm, Qwen25Vl, Qwen3Vl, Qwen35, InternVl, Siglip)
SUPPORTED = ", ".join(family.name for family in FAMILIES)


def family_of(mmproj: GgufFile) -> type[Family]:
    for family in FAMILIES:
        if family.recognises(mmproj):
            return family
    projector = projector_of(mmproj)
    raise ModelError(
        f"{mmproj.path} is {f'an encoder of type {projector!r}' if projector else 'not an mmproj'}, which is "
        f"not supported. Use the mmproj of one of: {SUPPORTED}."
    )
