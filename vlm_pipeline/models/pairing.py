"""Whether an mmproj belongs to a decoder, and which one beside it does."""

import re
from pathlib import Path

import numpy as np

from vlm_pipeline.decoders.gguf.config import DecoderConfig
from vlm_pipeline.errors import ModelError
from vlm_pipeline.gguf_format.reader import GgufFile
from vlm_pipeline.models.families import SUPPORTED, family_of
from vlm_pipeline.models.families.base import Family
from vlm_pipeline.options.image import ImageOptions


def is_mmproj_name(name: str) -> bool:
    return "mmproj" in name.lower() and name.lower().endswith(".gguf")


def check_pair(family: Family, decoder: GgufFile) -> None:
    width, marker = DecoderConfig.of(decoder).row_width, _opening_marker(family)
    if decoder.architecture not in family.architectures or family.row_width != width:
        flaw = f"{width} wide"
    elif marker not in decoder.metadata.get("tokenizer.ggml.tokens", ()):
        flaw = f"no {marker} token"  # such as the text model that the vision model was trained from
    else:
        return
    raise ModelError(
        f"The encoder {family.file.path} ({family.name}, {family.row_width} wide) does not fit the decoder "
        f"{decoder.path} ({decoder.architecture}, {flaw}). Use two files made from one model of: {SUPPORTED}."
    )


def _opening_marker(family: Family) -> str:
    views = type(family)(family.file, exact=False).view(np.zeros((1, 1, 3), np.uint8), ImageOptions(detail="low"))
    return str(views.layout[0]).partition(">")[0] + ">"


def mmproj_beside(path: Path) -> Path | None:
    """Files that are damaged, unsupported or made for another decoder are passed over."""
    candidates = sorted(each for each in path.parent.glob("*") if is_mmproj_name(each.name) and each != path)
    if not candidates:
        return None
    decoder = GgufFile(path)
    fitting = [family for each in candidates if (family := _open_if_fitting(each, decoder))]
    if not fitting:
        return None
    # Fine-tunes of one model have the same shapes, so only their names tell them apart.
    name = _model_name(decoder)
    named = [each for each in fitting if name and _model_name(each.file) == name]
    chosen = named or [each for each in fitting if not (name and _model_name(each.file))]
    if len({each.fingerprint for each in chosen}) != 1:
        listed = ", ".join(each.file.path.name for each in chosen or fitting)
        doubt = "several fit" if chosen else "those that fit are named for another model"
        raise ModelError(f"Cannot tell which mmproj belongs to {path}: {doubt} ({listed}). Give [[vision_encoder]].")
    # What is left is one encoder at several precisions.
    return max((each.file.path for each in chosen), key=lambda each: each.stat().st_size)


def _open_if_fitting(path: Path, decoder: GgufFile) -> Family | None:
    try:
        file = GgufFile(path)
        family = family_of(file)(file, exact=False)
        check_pair(family, decoder)
    except ModelError:
        return None
    return family


def _model_name(file: GgufFile) -> str:
    return re.sub(r"[\W_]", "", str(file.metadata.get("general.name", "")).lower())
