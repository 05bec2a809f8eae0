"""`vlm ask` and `vlm chat`."""

import os
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from vlm_pipeline.errors import InputError
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import DEFAULT_QUESTION, AttachmentOptions, ImageOptions
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.storage.paths import expand_home
from vlm_pipeline.ui.cli.answers import HideStats, JsonFlag, print_answer
from vlm_pipeline.ui.cli.arguments import PromptFile, PromptFlag, one_prompt
from vlm_pipeline.ui.cli.console import say

Images = Annotated[
    list[str] | None, typer.Option("--image", "-i", help="An image or PDF: a file, a URL, or - for stdin. Repeatable.")
]
System = Annotated[str | None, typer.Option("--system", help="A system prompt.")]


def ask(
    model: ModelOptions,
    image_options: ImageOptions,
    attached: AttachmentOptions,
    generation: GenerationOptions,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[FILE]... [QUESTION]",
            help=f"Pictures, PDFs, URLs or a video, and the question. Default: {DEFAULT_QUESTION}",
        ),
    ] = None,
    images: Images = None,
    prompt: PromptFlag = None,
    prompt_file: PromptFile = None,
    system: System = None,
    as_json: JsonFlag = False,
    hide_stats: HideStats = False,
) -> None:
    """Answer a question about images, a document or a video."""
    from vlm_pipeline.ui.cli import named_files

    has_question = prompt is not None or prompt_file is not None
    named, question = named_files.split_arguments(arguments or [], has_question, bool(images or attached.video))
    text = one_prompt(question, prompt, file=prompt_file)
    if not (images or named or attached.video):
        named = ["-"] if named_files.is_picture_on_stdin() else named_files.files_in_question(question or "")
    named, attached = named_files.with_video(named, attached)
    sources = _sources([*(images or []), *named], attached)
    if not sources and not attached.video:
        if text is None:
            raise InputError('There is nothing to answer. Try: vlm ask photo.jpg "What is this?"')
        if named_files.is_data_piped():
            say("Note: stdin is not read, so the model sees no picture. To show it one from there, add [[images=-]].")

    from vlm_pipeline.conversation import Conversation
    from vlm_pipeline.pool import Models

    keywords = asdict(image_options) | asdict(attached) | asdict(generation)
    with Models(model) as models:
        stream = Conversation(models, system).stream(DEFAULT_QUESTION if text is None else text, sources, **keywords)
        print_answer(stream, as_json=as_json, hide_stats=hide_stats)


def chat(
    model: ModelOptions,
    image_options: ImageOptions,
    attached: AttachmentOptions,
    generation: GenerationOptions,
    files: Annotated[
        list[str] | None, typer.Argument(metavar="[FILE]...", help="Pictures, PDFs, URLs or a video to talk about.")
    ] = None,
    images: Images = None,
    system: System = None,
    hide_stats: HideStats = False,
) -> None:
    """Talk about images in the terminal. /image FILE attaches, /clear starts again, /exit or Ctrl-D leaves."""
    from vlm_pipeline.pool import Models
    from vlm_pipeline.ui.cli.named_files import with_video
    from vlm_pipeline.ui.cli.terminal_chat import TerminalChat

    named, attached = with_video(files or [], attached)
    images = [*(images or []), *named]
    if "-" in images:
        raise InputError("vlm chat reads questions from stdin, so --image - cannot be used. Name a file.")
    sources = _sources(images, attached)
    with Models(model) as models:
        session = TerminalChat(models, system, asdict(image_options) | asdict(generation), hide_stats)
        session.run(sources, attached)


def _sources(images: list[str], attached: AttachmentOptions) -> list[str | bytes]:
    """A mistyped path is reported now, and not after the model has been downloaded."""
    from vlm_pipeline.images.isolation import start_worker
    from vlm_pipeline.images.sources import MAX_FILE_BYTES, is_url, open_file

    attached.check_frames()
    if images.count("-") > 1:
        raise InputError("stdin holds one image, but --image - was given twice. Name the others as files.")
    for image in [*images, *([str(attached.video)] if attached.video else [])]:
        if image != "-" and not is_url(image) and not _is_openable(image):
            open_file(image)
    if attached.video or not all(image.lower().endswith((".jpg", ".jpeg")) for image in images):
        start_worker()  # it gets ready while the model loads
    return [sys.stdin.buffer.read(MAX_FILE_BYTES + 1) if image == "-" else image for image in images]


def _is_openable(path: str) -> bool:
    """Without opening it, which would use up a named pipe."""
    return os.path.exists(expand_home(path)) and not os.path.isdir(expand_home(path))  # noqa: PTH110, PTH112
