"""`vlm caption` and `vlm batch`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from vlm_pipeline.errors import InputError
from vlm_pipeline.options.fields import option
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.options.model import DEFAULT_MODEL, ModelOptions
from vlm_pipeline.runs.options import BatchOptions
from vlm_pipeline.storage.paths import expand_home
from vlm_pipeline.tasks.caption.options import CaptionOptions
from vlm_pipeline.tasks.options import RecordOptions
from vlm_pipeline.ui.cli.arguments import PromptFile, one_prompt

if TYPE_CHECKING:
    from vlm_pipeline.runs.export.base import Exporter
    from vlm_pipeline.tasks.base import Item, Task


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions(ModelOptions):
    model: str = option(
        DEFAULT_MODEL, "Alias, hub id, folder, .gguf or .rkllm file.", flags=("--model", "-m", "--checkpoint")
    )


@dataclass(frozen=True, kw_only=True)
class OutputTokenOptions(GenerationOptions):
    max_new_tokens: int = option(
        2048,
        "Stop after this many tokens, or when the context is full.",
        low=1,
        flags=("--max-new-tokens", "--output-max-tokens"),
    )


def caption(
    paths: Annotated[
        list[str], typer.Argument(help="Pictures, PDFs, videos, folders, globs, and lists of them.", metavar="PATH...")
    ],
    captions: CaptionOptions,
    run: BatchOptions,
    model: ModelOptions,
    image_options: ImageOptions,
    generation: GenerationOptions,
    prompt_file: PromptFile = None,
    sidecar: Annotated[
        bool, typer.Option("--sidecar", help="Write the caption of a.jpg to a.txt, and a.mp4's to a.srt.")
    ] = False,
    xmp: Annotated[bool, typer.Option("--xmp", help="Merge captions and keywords into XMP sidecars.")] = False,
    xmp_name: Annotated[
        Literal["auto", "short", "long"],
        typer.Option(help="short is a.xmp (Lightroom), long is a.jpg.xmp (darktable); auto follows the library."),
    ] = "auto",
    report: Annotated[Path | None, typer.Option(help="Also write a contact sheet to this .html file.")] = None,
) -> None:
    """Caption and tag files and folders. The same command resumes a run that was stopped."""
    from vlm_pipeline.runs.export.report import Report
    from vlm_pipeline.runs.export.sidecars import Sidecars
    from vlm_pipeline.runs.export.xmp_sidecars import XmpSidecars
    from vlm_pipeline.runs.inputs.pages import page_items
    from vlm_pipeline.tasks.caption.task import Captioning

    task = Captioning(
        replace(captions, prompt=one_prompt(captions.prompt, file=prompt_file)), image_options, generation
    )
    exporters = row_exporters(run) if run.output_file or not (sidecar or xmp) else []
    exporters += [Report(expand_home(report), run.overwrite)] if report else []
    exporters += [Sidecars(is_all_wanted=not (xmp or captions.keywords))] if sidecar else []
    exporters += [XmpSidecars(run.overwrite, exporters, xmp_name)] if xmp else []
    if xmp_name != "auto" and not xmp:
        raise InputError("[[xmp_name]] names the sidecars of [[xmp]]. Add that, or drop it.")
    if captions.keywords and sidecar and not (run.output_file or xmp):
        raise InputError("A .txt sidecar has no place for [[keywords]]. Add [[xmp]] or [[output_file]].")
    named, lists = with_lists(paths, run)
    items = page_items(named, captions.pages, captions)
    run_command(task, items, exporters, model, run, [*lists, prompt_file] if prompt_file else lists)


def batch(
    input_file: Annotated[Path, typer.Option(help="JSONL, a JSON array, CSV or TSV; - is stdin.")],
    records: RecordOptions,
    run: BatchOptions,
    model: CheckpointOptions,
    image_options: ImageOptions,
    generation: OutputTokenOptions,
) -> None:
    """Answer each record of a JSONL or CSV file. The same command resumes a run that was stopped."""
    from vlm_pipeline.runs.inputs.lists import ListFile
    from vlm_pipeline.runs.inputs.records import record_items
    from vlm_pipeline.tasks.records import Answering

    task, source = Answering(records, image_options, generation), expand_home(input_file)
    protected = Path("/dev/stdin") if str(source) == "-" else source
    items = record_items(task, ListFile(source, run.input_encoding))
    run_command(task, items, row_exporters(run), model, run, [protected])


def with_lists(paths: list[str], run: BatchOptions) -> tuple[list[Any], list[Path]]:
    """Return the paths with each list of files in its encoding, and those lists' own paths."""
    from vlm_pipeline.runs.inputs.lists import ListFile
    from vlm_pipeline.runs.inputs.paths import is_list

    lists = {path: ListFile(expand_home(path), run.input_encoding) for path in paths if is_list(path)}
    if run.input_encoding and not lists:
        raise InputError("[[input_encoding]] applies to a list of files, and none was given. Drop it.")
    return [lists.get(path, path) for path in paths], [each.path for each in lists.values()]


def row_exporters(run: BatchOptions) -> "list[Exporter]":
    """Return the exporter of the output file, or else that of stdout."""
    from vlm_pipeline.runs.export.stdout import Stdout
    from vlm_pipeline.runs.export.tables import row_file

    if run.output_file is None or str(run.output_file) in ("-", "/dev/stdout"):
        return [Stdout()]
    return [row_file(run.output_file)]


def run_command(
    task: "Task",
    items: "Iterable[Item]",
    exporters: "list[Exporter]",
    model: ModelOptions,
    run: BatchOptions,
    inputs: Sequence[Path] = (),
) -> None:
    """Run a task with a progress bar, and exit with status 1 if an item failed. No exporter may write the `inputs`."""
    from vlm_pipeline.runs.executors.dispatch import Dispatcher
    from vlm_pipeline.runs.export.stdout import Stdout
    from vlm_pipeline.runs.run import Run
    from vlm_pipeline.ui.cli.batch_progress import BatchProgress

    executor = Dispatcher(model, run)
    progress = BatchProgress(prints_rows=isinstance(exporters[0], Stdout))
    progress.follow(Run(task, items, executor, exporters, overwrite=run.overwrite, protected=inputs))
    if progress.counts.failed:
        raise typer.Exit(1)
