"""`vlm index` and `vlm search`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vlm_pipeline.options.model import SEARCH_MODEL, ModelOptions
from vlm_pipeline.runs.options import RunnerOptions
from vlm_pipeline.ui.cli.console import say
from vlm_pipeline.ui.cli.groups import Only

if TYPE_CHECKING:
    from vlm_pipeline.tasks.search.queries import SearchHit


IndexFlag = Annotated[Path | None, typer.Option("--index", help="The index's file. Default: index.sqlite in VLM_HOME.")]


def index(
    paths: Annotated[
        list[str], typer.Argument(help="Pictures, PDFs, videos, folders, globs, and lists of them.", metavar="PATH...")
    ],
    run: RunnerOptions,
    placement: Annotated[ModelOptions, Only("threads", "device")],
    file: IndexFlag = None,
    captions: Annotated[
        list[Path] | None, typer.Option(help="Also search the rows of `vlm caption` in this JSONL file.")
    ] = None,
    prune: Annotated[
        bool, typer.Option("--prune", help="Also forget files whose drive or whole folder is away.")
    ] = False,
    videos: Annotated[bool, typer.Option("--videos", help="Also take the videos inside folders.")] = False,
    model: Annotated[
        str | None, typer.Option("--model", "-m", help=f"Default: the index's own, or {SEARCH_MODEL}.")
    ] = None,
) -> None:
    """Make photos and documents searchable. The same command brings the index up to date."""
    from vlm_pipeline.runs.export.index import update_index
    from vlm_pipeline.tasks.search.index_file import index_path
    from vlm_pipeline.ui.cli.batch_progress import BatchProgress

    path, progress = index_path(file), BatchProgress(prints_rows=False)
    counts = update_index(
        path, paths, progress.follow, placement, model, runner=run, captions=captions or (), prune=prune, videos=videos
    )
    if away := counts.pop("unreachable", 0):
        say(f"Files that are kept though their drive or folder is away: {away:,}. --prune forgets them.")
    say(f"{path}: {', '.join(f'{count:,} {kind}' for kind, count in counts.items()) or 'no change'}.")
    if progress.counts.failed:
        raise typer.Exit(1)


def search(
    placement: Annotated[ModelOptions, Only("threads")],
    words: Annotated[list[str] | None, typer.Argument(help="What to look for, in any major language.")] = None,
    like: Annotated[str | None, typer.Option(metavar="IMAGE", help="Find pictures like this one.")] = None,
    file: IndexFlag = None,
    limit: Annotated[int, typer.Option(help="How many to list.")] = 10,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON object on each line.")] = False,
) -> None:
    """Find indexed photos and pages by words, or by another photo."""
    from vlm_pipeline.index import Index

    with Index(file, threads=placement.threads) as opened:
        hits = opened.search(" ".join(words or ()), like=like, limit=limit)
    if not hits:
        say("The index is empty. Fill it with `vlm index FOLDER`.")
    elif not any(hit["matched"] for hit in hits):
        say("No good match. These are only the closest.")
    for hit in hits:
        print(json.dumps(hit, ensure_ascii=False) if as_json else _described(hit))


def _described(hit: "SearchHit") -> str:
    from vlm_pipeline.runs.rows import place_of

    def printable(text: str) -> str:
        return text if text.isprintable() else ascii(text)

    place = printable(hit["path"]) + place_of(dict(hit))
    reason = hit["matched"][0] if hit["matched"] else "no good match"
    excerpt = f": {printable(hit['excerpt'])}" if "excerpt" in hit else ""
    return f"{hit['score']:.3f}  {place}{'  (missing)' if 'missing' in hit else ''}  [{reason}{excerpt}]"
