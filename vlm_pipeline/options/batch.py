"""What a run over many items asks, and where it runs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vlm_pipeline.errors import InputError
from vlm_pipeline.options.fields import Options, option

Style = Literal["short", "detailed", "alt-text", "tags"]


@dataclass(frozen=True, kw_only=True)
class RowOptions(Options):
    review_below: float | None = option(
        None, "Give each row `review`, which is true if its confidence is below this.", low=0, high=1
    )


@dataclass(frozen=True, kw_only=True)
class CaptionOptions(RowOptions):
    style: Style | None = option(None, "A ready-made prompt, and how its answer is tidied. Default: short.")
    prompt: str | None = option(None, "Your own prompt. {name} and {folder} stand for the file's.")
    system: str | None = option(None, "A system prompt.")
    prefix: str = option("", "Text before each caption, such as a trigger word.")
    suffix: str = option("", "Text after each caption.")
    keywords: str | None = option(
        None, "Add those of a file's keywords, or of `builtin`, that fit each picture.", metavar="FILE"
    )
    pages: str | None = option(None, "Pages of each PDF or multi-page TIFF, such as 1-3,5. Default: all.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prompt is not None and not self.prompt.strip():
            raise InputError("[[prompt]] is empty. Give some text, or use [[style]].")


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


@dataclass(frozen=True, kw_only=True)
class ReadOptions(Options):
    pages: str | None = option(None, "Pages of each PDF or multi-page TIFF, such as 1-3,5. Default: all.")
    text_layer: bool = option(True, "Use a PDF's own text, where it matches the page.")
    prompt: str | None = option(None, "What to ask a model that writes Markdown, in place of vlm's own words.")


@dataclass(frozen=True, kw_only=True)
class RunnerOptions(Options):
    runner: Literal["local", "ray"] = option("local", "Run on this machine, or on Ray.")
    ray_address: str | None = option(None, "The Ray cluster to join, as HOST:PORT or auto. Default: start one here.")
    tensor_parallel_size: int | None = option(None, "Run this many copies of the model, one per GPU.", low=1)
    cuda_visible_devices: str | None = option(None, "The GPUs to use, such as 0,1.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ray_address and self.runner != "ray":
            raise InputError("[[ray_address]] needs [[runner=ray]]. Add it.")
        if self.ray_address and self.cuda_visible_devices is not None:
            raise InputError("[[cuda_visible_devices]] cannot reach a running cluster. Set it for `ray start`.")


@dataclass(frozen=True, kw_only=True)
class BatchOptions(RunnerOptions):
    output_file: Path | None = option(
        None, "A .jsonl, .csv or .parquet file, which a later run resumes.", flags=("--output-file", "-o")
    )
    input_encoding: str | None = option(None, "Of a list that is not Unicode, such as cp1252.")
    overwrite: bool = option(False, "Replace earlier results, in place of resuming or keeping them.")
