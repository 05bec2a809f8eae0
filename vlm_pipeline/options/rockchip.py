"""Options of Rockchip's runtime, and of encoders exported for it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vlm_pipeline.errors import InputError
from vlm_pipeline.options.fields import Options, option

FamilyName = Literal[
    "smolvlm", "qwen2-vl", "qwen2.5-vl", "qwen3-vl", "qwen3.5", "internvl3", "minicpm-v", "deepseek-ocr"
]

MAX_ENCODER_SIDE = 4096
MAX_CPU_MASK = 0xFF


@dataclass(frozen=True, kw_only=True)
class RockchipOptions(Options):
    family: FamilyName | None = option(
        None, "Gives the encoder's size, normalisation and layout, the image markers and the template."
    )
    embedding_width: int | None = option(
        None, "The decoder's hidden size. Default: that of the family's known models.", low=1
    )
    encoder_input_shape: tuple[int, int] | None = option(
        None, "The size the encoder was exported at. Default: the file's, or the family's.", metavar="HxW"
    )
    img_start_token: str | None = option(None, "Text before an image's tokens. Default: the family's.")
    img_end_token: str | None = option(None, "Text after an image's tokens. Default: the family's.")
    img_content_token: str | None = option(None, "The token that image rows stand in for. Default: the family's.")
    lib: Path | None = option(None, "librkllmrt.so. Default: $RKLLM_LIB, then the loader's path.")
    rkllm_version: str | None = option(
        None, "Treat the library as this release, such as 1.2.3. Default: read from the file."
    )
    n_keep: int = option(-1, "Tokens kept when the context shifts; -1 lets the runtime choose.", low=-1)
    role: Literal["user", "tool"] = option("user", "Send messages as the user's, or as a tool's results.")
    keep_history: bool = option(True, "Show the model a conversation's earlier turns.")
    cpu_mask: str | None = option(
        None, "CPUs for the runtime, a bit for each, such as 0xf0. Default: the chip's fast ones.", also=int
    )
    base_domain_id: int | None = option(
        None, "First NPU memory domain. Default: 1 on RK3588 and RK3576, else 0.", low=0, high=255
    )
    embed_flash: bool = option(True, "Read word embeddings from storage, to save memory.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.encoder_input_shape is not None:
            self._store("encoder_input_shape", _shape(self.encoder_input_shape))
        if self.cpu_mask is not None:
            self._store("cpu_mask", _mask(self.cpu_mask))
        if self.img_content_token == "":
            raise InputError("[[img_content_token]] cannot be empty. Give the model's image token.")


def _shape(value: str | Sequence[int]) -> tuple[int, int]:
    text = "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    found = re.fullmatch(r"(\d{1,5})[x,](\d{1,5})", text.lower().replace(" ", ""))
    if not found or not all(0 < int(side) <= MAX_ENCODER_SIDE for side in found.groups()):
        raise InputError(
            f"[[encoder_input_shape]] cannot be {value!r}. "
            f"Give height and width up to {MAX_ENCODER_SIDE}, such as 448x448."
        )
    return int(found[1]), int(found[2])


def _mask(value: str | int) -> str:
    try:
        mask = int(str(value), 0)
    except ValueError:
        mask = 0
    if not 0 < mask <= MAX_CPU_MASK:
        raise InputError(f"[[cpu_mask]] cannot be {value!r}. Give a mask from 0x01 to {MAX_CPU_MASK:#x}.")
    return hex(mask)
