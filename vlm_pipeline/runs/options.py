"""Where a run takes place, and where its rows go."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vlm_pipeline.errors import InputError
from vlm_pipeline.options.fields import Options, option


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
        None,
        "A .jsonl, .csv, .xlsx or .parquet file, or a video's .srt or .vtt. A later run resumes it.",
        flags=("--output-file", "-o"),
    )
    input_encoding: str | None = option(None, "Of a list that is not Unicode, such as cp1252.")
    overwrite: bool = option(False, "Replace earlier results, in place of resuming or keeping them.")
