"""`vlm extract`."""

from typing import Annotated

import typer

from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.runs.options import BatchOptions
from vlm_pipeline.tasks.extract.options import ExtractOptions
from vlm_pipeline.ui.cli.commands.batch import row_exporters, run_command, with_lists


def extract(
    paths: Annotated[
        list[str], typer.Argument(help="Pictures, PDFs, folders, globs, and lists of them.", metavar="PATH...")
    ],
    fields: ExtractOptions,
    run: BatchOptions,
    model: ModelOptions,
    image_options: ImageOptions,
) -> None:
    """Put the fields of receipts, invoices and forms in a table. Doubts are marked. The same command resumes a run."""
    from vlm_pipeline.runs.inputs.pages import whole_file_items
    from vlm_pipeline.tasks.extract.task import Extracting

    task = Extracting(fields, image_options)
    named, lists = with_lists(paths, run)
    run_command(task, whole_file_items(named), row_exporters(run), model, run, lists)
