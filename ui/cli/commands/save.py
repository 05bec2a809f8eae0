"""`vlm save`."""

from typing import Annotated

import typer

from vlm_pipeline.errors import InputError
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.ui.cli.console import say
from vlm_pipeline.ui.cli.groups import expand_options

app = typer.Typer()


@app.command()
@expand_options
def save(
    name: Annotated[str, typer.Argument(help="What --model will call it.")],
    model: ModelOptions,
    force: Annotated[bool, typer.Option("--force", help="Replace a combination of this name.")] = False,
) -> None:
    """Save a model with its encoder, family and other loading flags under a name."""
    from vlm_pipeline.models.store import combinations

    if not any(model.changed()):
        raise InputError("There is nothing to save. Give --model and the flags that go with it.")
    if name in combinations.saved_names() and not force:
        raise InputError(f"A combination is already called {name}. Choose another name, or add --force.")
    combinations.save(name, model)
    say(f"Saved. Use it with --model {name}, and remove it with `vlm rm {name}`.")
