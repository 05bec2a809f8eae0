"""The options that several tasks share, and those of answering records."""

from dataclasses import dataclass
from typing import Literal

from vlm_pipeline.errors import InputError
from vlm_pipeline.options.fields import Options, option


@dataclass(frozen=True, kw_only=True)
class RowOptions(Options):
    review_below: float | None = option(
        None, "Give each row `review`, which is true if its confidence is below this.", low=0, high=1
    )


@dataclass(frozen=True, kw_only=True)
class SceneOptions(Options):
    videos: bool = option(False, "Also take the videos inside folders.")
    every: float | None = option(
        None, "Divide each video into spans of this length. Default: into scenes.", low=0.1, metavar="SECONDS"
    )


@dataclass(frozen=True, kw_only=True)
class RecordOptions(RowOptions):
    input_key: str = option("query", "The field that holds the prompt.")
    image_key: str = option("image", "The field that holds an image's path, or a list of them.")
    system: str | None = option(None, "A system prompt.")
    raw: bool = option(False, "Continue each prompt as it is, with no chat template.")
    output_style: Literal["plain", "tagged"] = option("plain", "tagged: <s>text</s>, with no </s> if it was cut off.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.raw and self.system:
            raise InputError("[[raw]] skips the chat template, so [[system]] has no place. Drop one.")
        if self.input_key == self.image_key:
            raise InputError(f"[[input_key]] and [[image_key]] are both {self.input_key!r}. Name two fields.")
