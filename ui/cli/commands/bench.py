"""`vlm bench`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.ui.cli.console import open_pipeline, say
from vlm_pipeline.ui.cli.groups import expand_options

app = typer.Typer()


@app.command()
@expand_options
def bench(
    model: ModelOptions,
    repeats: Annotated[int, typer.Option(min=1, help="Runs behind each figure.")] = 5,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as a JSON list.")] = False,
) -> None:
    """Measure a model on this machine."""
    from vlm_pipeline.diagnostics.bench import Bench

    with open_pipeline(model) as pipeline:
        say(f"{pipeline.name}: median and range of {repeats} runs. Close other programs for steady figures.")
        figures = Bench(pipeline, repeats).run()
        if as_json:
            print(json.dumps([asdict(figure) for figure in figures]))
            return
        for figure in figures:
            form = ".2f" if figure.unit == "s" else ".0f"
            spread = f"({figure.least:{form}} to {figure.most:{form}})"
            print(f"{figure.name:40}{figure.median:8{form}} {figure.unit:9}{spread}", flush=True)
