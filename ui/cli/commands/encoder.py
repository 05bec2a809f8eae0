"""`vlm embed` and `vlm export`."""

from pathlib import Path
from typing import Annotated

import typer

from vlm_pipeline.errors import InputError
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.options.model import EXPORTED_SUFFIXES, ModelOptions
from vlm_pipeline.runtime.progress import terminal_progress
from vlm_pipeline.ui.cli.arguments import ModelArgument, ModelFlag, one_model
from vlm_pipeline.ui.cli.console import say


def embed(
    image: Annotated[list[str], typer.Option(help="An image file. Repeat it to join several images' rows.")],
    output_file: Annotated[Path, typer.Option("--output-file", "-o", help="The .npy file to write.")],
    model: ModelOptions,
    view: ImageOptions,
) -> None:
    """Save the vision encoder's output for images. It is float32 rows of (tokens, width)."""
    from vlm_pipeline.models.embeddings import embed_images
    from vlm_pipeline.ui.cli.arrays import check_array_target, write_array

    check_array_target(output_file)
    with terminal_progress() as progress:
        rows = embed_images(image, model, view, progress)
    write_array(rows, output_file)


def export(
    encoder: Annotated[Path, typer.Option(help="The .onnx file to write.")],
    name: ModelArgument = None,
    model: ModelFlag = None,
    vision_encoder: Annotated[Path | None, typer.Option(help="An mmproj .gguf, in place of the model's own.")] = None,
) -> None:
    """Write a vision encoder as ONNX. It is fp32 with standard operators, ready for RKNN conversion."""
    from vlm_pipeline.models.loading import export_encoder

    if encoder.suffix.lower() != ".onnx" or not encoder.parent.is_dir():
        raise InputError(f"Cannot write {encoder}. Give --encoder an .onnx file in a folder that exists.")
    if vision_encoder and vision_encoder.suffix.lower() in EXPORTED_SUFFIXES:
        raise InputError(f"{vision_encoder} is exported already. Give --vision-encoder an mmproj .gguf file.")
    with terminal_progress() as progress:
        export_encoder(ModelOptions(model=one_model(name, model), vision_encoder=vision_encoder), encoder, progress)
    say(f"Saved {encoder}. It takes normalised pixels, so give the converter the model's mean and deviation.")
