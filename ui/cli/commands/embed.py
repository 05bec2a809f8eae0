"""`vlm embed`."""

from pathlib import Path
from typing import Annotated

import typer

from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.runtime.progress import terminal_progress
from vlm_pipeline.ui.cli.console import say
from vlm_pipeline.ui.cli.groups import expand_options

app = typer.Typer()


@app.command()
@expand_options
def embed(
    image: Annotated[list[str], typer.Option(help="An image file. Repeat it to join several images' rows.")],
    output_file: Annotated[Path, typer.Option("--output-file", "-o", help="The .npy file to write.")],
    model: ModelOptions,
    view: ImageOptions,
) -> None:
    """Save what the encoder makes of images, as float32 rows of (tokens, width)."""
    from vlm_pipeline.models.embeddings import embed_images, save_embeddings
    from vlm_pipeline.ui.cli.arrays import check_array_target

    check_array_target(output_file)
    with terminal_progress() as progress:
        rows = embed_images(image, model, view, progress)
    save_embeddings(rows, output_file)
    say(f"Saved {rows.shape[0]} tokens of width {rows.shape[1]} to {output_file}.")
