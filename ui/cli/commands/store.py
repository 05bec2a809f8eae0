"""`vlm pull`, `vlm list`, `vlm rm` and `vlm save`."""

from pathlib import Path
from typing import Annotated

import typer

from vlm_pipeline.errors import InputError, ModelError
from vlm_pipeline.models.store import reader as stored_reader
from vlm_pipeline.options.model import DEFAULT_MODEL, ModelOptions, Precision, Quant
from vlm_pipeline.runtime.progress import terminal_progress
from vlm_pipeline.storage.paths import expand_home
from vlm_pipeline.ui.cli.arguments import ModelArgument, ModelFlag, one_model
from vlm_pipeline.ui.cli.console import say


def pull(
    name: ModelArgument = None,
    model: ModelFlag = None,
    quant: Annotated[
        Quant | None, typer.Option(help="Weights of the decoder. Default: a stored copy, or q8_0.")
    ] = None,
    precision: Annotated[Precision | None, typer.Option(help="Arithmetic of the encoder. Default: int8.")] = None,
    source: Annotated[
        Path | None, typer.Option("--from", metavar="FOLDER", help="For pp-ocr: take its graphs from this folder.")
    ] = None,
) -> None:
    """Download, convert and compile a model. It then starts quickly and needs no network."""
    if one_model(name, model).lower() == stored_reader.NAME:
        if quant or precision:
            raise InputError(f"{stored_reader.NAME} comes in one form. Leave out --quant and --precision.")
        return _pull_reader(source)
    if source:
        raise InputError(f"--from is for {stored_reader.NAME}. For another model, give its folder as the name.")
    from vlm_pipeline.models.loading import prepare_model

    options = ModelOptions(model=one_model(name, model), quant=quant, precision=precision)
    with terminal_progress() as progress:
        folder, verdict = prepare_model(options, progress)
    print(folder)
    if verdict and verdict.is_broken:
        return  # the warning is the last word
    if verdict:
        say(f"It answered {verdict.asked - len(verdict.misses)} of {verdict.asked} questions about the samples right.")
    say(f"Ready. Use it with --model {options.model}" + (f" --quant {quant}" if quant else ""))


def _pull_reader(source: Path | None) -> None:
    from vlm_pipeline.models.text_reader import load_text_reader

    with terminal_progress() as progress:
        if source:
            stored_reader.copy_from(expand_home(source), progress)
        load_text_reader(progress=progress)
    print(stored_reader.location())
    say("Ready. `vlm read`, `vlm extract` and `vlm index` use it by themselves.")


def _megabytes(folder: Path) -> str:
    return f"{sum(path.stat().st_size for path in folder.rglob('*') if path.is_file()) / 1e6:.0f} MB"


def list_models(
    available: Annotated[bool, typer.Option("--available", help="List the models that have an alias.")] = False,
) -> None:
    """List the stored models and combinations, or what can be pulled."""
    if available:
        return _list_available()
    from vlm_pipeline.models.resolver import alias_of
    from vlm_pipeline.models.store import checkpoints
    from vlm_pipeline.models.store.combinations import saved_names
    from vlm_pipeline.models.store.manifest import Manifest

    rows = [(name, "combination", "", "") for name in saved_names()]
    for folder in checkpoints.stored():
        try:
            source = Manifest.read(folder).source
        except ModelError as error:
            say(error)
            continue
        rows.append((alias_of(source), folder.name, _megabytes(folder), str(folder)))
    reader = stored_reader.location()
    if reader.is_dir():
        rows.append((stored_reader.NAME, reader.name, _megabytes(reader), str(reader)))
    if not rows:
        say(f"No models yet. Fetch one with `vlm pull {DEFAULT_MODEL}`, or see `vlm list --available`.")
    for name, kind, size_text, place in rows:
        print(f"{name:{max(len(row[0]) for row in rows)}}  {kind:5}  {size_text:>8}  {place}".rstrip())


def _list_available() -> None:
    from vlm_pipeline.models.catalogue import CATALOGUE

    rows = [("Alias", "Download", "Memory", "Real weights", "Licence", "Good at")]
    for alias, each in CATALOGUE.items():
        sizes = f"{each.download_gigabytes:.1f} GB", f"{each.memory_gigabytes:.1f} GB"
        rows.append((alias, *sizes, "run" if each.has_run else "not yet run", each.licence, each.good_at))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    say(f"Memory is an estimate. The default is {DEFAULT_MODEL}. Fetch another with `vlm pull ALIAS`.")
    say(f"The text reader, {stored_reader.NAME}, takes 31 MB and works beside any of them.")


def rm(
    model: Annotated[str, typer.Argument(help="A name from `vlm list`.")],
    quant: Annotated[Quant | None, typer.Option(help="Remove only this copy.")] = None,
) -> None:
    """Remove a stored model or a saved combination. Its source is left alone."""
    from vlm_pipeline.models.store import checkpoints
    from vlm_pipeline.models.store.combinations import forget

    if model.lower() == stored_reader.NAME and quant is None:
        return say(f"Removed {stored_reader.remove()}")
    for removed in [model] if quant is None and forget(model) else checkpoints.remove(model, quant):
        say(f"Removed {removed}")


def save(
    name: Annotated[str, typer.Argument(help="What --model will call it.")],
    model: ModelOptions,
    force: Annotated[bool, typer.Option("--force", help="Replace a combination of this name.")] = False,
) -> None:
    """Give a name to a model with its encoder and other loading flags."""
    from vlm_pipeline.models.store import combinations

    if not any(model.changed()):
        raise InputError("There is nothing to save. Give --model and the flags that go with it.")
    if name in combinations.saved_names() and not force:
        raise InputError(f"A combination is already called {name}. Choose another name, or add --force.")
    combinations.save(name, model)
    say(f"Saved. Use it with --model {name}, and remove it with `vlm rm {name}`.")
