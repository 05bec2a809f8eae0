"""`vlm read`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import typer

from vlm_pipeline.errors import InputError
from vlm_pipeline.options.fields import option
from vlm_pipeline.options.model import READING_MODEL, ModelOptions
from vlm_pipeline.runs.options import RunnerOptions
from vlm_pipeline.storage.paths import expand_home
from vlm_pipeline.tasks.read.options import ReadOptions
from vlm_pipeline.ui.cli.console import say


@dataclass(frozen=True, kw_only=True)
class ReadingModelOptions(ModelOptions):
    model: str = option(READING_MODEL, "Alias, hub id, folder, .gguf or .rkllm file.", flags=("--model", "-m"))


def read(
    paths: Annotated[
        list[str], typer.Argument(help="Scans, PDFs, folders, globs, and lists of them.", metavar="FILE...")
    ],
    options: ReadOptions,
    run: RunnerOptions,
    model: ReadingModelOptions,
    output_dir: Annotated[
        Path | None, typer.Option("--output-dir", "-o", help="Write NAME.md for each file here. A later run resumes.")
    ] = None,
    format: Annotated[
        Literal["markdown", "html", "json"], typer.Option(help="JSON has each block's kind and box.")
    ] = "markdown",
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Read again, and replace the files that exist.")
    ] = False,
) -> None:
    """Turn scans, photographed pages and PDFs into Markdown."""
    from vlm_pipeline.runs.executors.dispatch import Dispatcher
    from vlm_pipeline.runs.export.documents import PrintedTranscripts, TranscriptFiles
    from vlm_pipeline.runs.inputs.pages import page_items
    from vlm_pipeline.runs.run import Run
    from vlm_pipeline.tasks.read.task import Reading
    from vlm_pipeline.ui.cli.batch_progress import BatchProgress

    if overwrite and not output_dir:
        raise InputError("[[overwrite]] applies to files. Add [[output_dir]], or drop it.")
    files = TranscriptFiles(expand_home(output_dir), format) if output_dir else None
    items, exporter = page_items(paths, options.pages), files or PrintedTranscripts(format)
    progress = BatchProgress(prints_rows=files is None)
    progress.follow(Run(Reading(options), items, Dispatcher(model, run), [exporter], overwrite=overwrite))
    if earlier := files and files.incomplete:
        say(f"Pages that an earlier run could not read whole: {earlier:,}. They are marked in the text.")
    if progress.counts.failed or progress.incomplete or earlier:
        raise typer.Exit(1)
