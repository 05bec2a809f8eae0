"""The options of captioning."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vlm_pipeline.errors import InputError
from vlm_pipeline.options.fields import option
from vlm_pipeline.tasks.options import RowOptions, SceneOptions

Style = Literal["short", "detailed", "alt-text", "tags"]


@dataclass(frozen=True, kw_only=True)
class CaptionOptions(SceneOptions, RowOptions):
    style: Style | None = option(None, "A ready-made prompt, and how its answer is tidied. Default: short.")
    prompt: str | None = option(None, "Your own prompt. {name} and {folder} stand for the file's.")
    max_words: int | None = option(None, "At most this many words in a caption. Default: 100 for detailed.", low=1)
    system: str | None = option(None, "A system prompt.")
    prefix: str = option("", "Text before each caption, such as a trigger word.")
    suffix: str = option("", "Text after each caption.")
    keywords: str | None = option(
        None, "Add those of a file's keywords, or of `builtin`, that fit each picture.", metavar="FILE", also=Path
    )
    pages: str | None = option(None, "Pages of each PDF or multi-page TIFF, such as 1-3,5. Default: all.", also=int)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prompt is not None and not self.prompt.strip():
            raise InputError("[[prompt]] is empty. Give some text, or use [[style]].")
