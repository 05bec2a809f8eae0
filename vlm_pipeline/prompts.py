"""Questions, the files that come with them, and the history that they follow."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from time import perf_counter
from typing import cast

import numpy as np

from vlm_pipeline.errors import ContextOverflowError, InputError
from vlm_pipeline.images.reading import ImageSource, choose_pages, read_pages
from vlm_pipeline.images.scenes import choose_frames
from vlm_pipeline.messages import Message, PromptImage
from vlm_pipeline.options.image import DEFAULT_FRAMES, AttachmentOptions, ImageOptions
from vlm_pipeline.pipeline import Pipeline

Part = str | PromptImage
Sources = ImageSource | Iterable[ImageSource]


class _TooManyImagesError(ContextOverflowError):
    @property
    def template(self) -> str:
        return (
            f"The images take more than the context's {self.context_length} tokens. "
            "Send fewer images, [[pages]] or [[frames]], use [[detail=low]], or raise [[max_context_len]]."
        )


def user_message(
    pipeline: Pipeline, text: str, images: Sources, attached: AttachmentOptions, options: ImageOptions
) -> Message:
    """Every page of each image in order, then a video's frames, then the text."""
    if not isinstance(text, str):
        raise InputError(f"The question must be text, not {type(text).__name__}. Pass pictures as images=[...].")
    attached.check_frames()
    sources = _listed(images)
    if attached.pages and not sources:
        raise InputError("[[pages]] chooses from a document, and none was given. Add [[images]].")
    parts: list[Part] = []
    tokens = 0
    for part in chain(_pages(pipeline, sources, attached, options), _frames(pipeline, attached, options)):
        parts.append(part)
        tokens += 0 if isinstance(part, str) else part.views.tokens
        # Stop reading as soon as it is hopeless: a long document would fill the memory first.
        if tokens >= pipeline.decoder.context_length:
            raise _TooManyImagesError(tokens, pipeline.decoder.context_length)
    if not parts and not text.strip():
        raise InputError("The question is empty. Give some text or an image.")
    return Message("user", (*parts, text))


def _listed(images: Sources) -> list[ImageSource]:
    is_one = isinstance(images, (str, bytes, bytearray, np.ndarray)) or not isinstance(images, Iterable)
    return cast(list[ImageSource], [images] if is_one else list(cast(Iterable[object], images)))


def _pages(
    pipeline: Pipeline, sources: list[ImageSource], attached: AttachmentOptions, options: ImageOptions
) -> Iterator[Part]:
    longest = 1
    for source in sources:
        started = perf_counter()
        for page in read_pages(source, attached.pages, spare_pictures=len(sources) > 1):
            longest = max(longest, page.count)
            yield pipeline.prepare(page, options, started)
            started = perf_counter()
    choose_pages(attached.pages, longest, "every file given")


def _frames(pipeline: Pipeline, attached: AttachmentOptions, options: ImageOptions) -> Iterator[Part]:
    if attached.video is None:
        return
    # Frames are many and alike, so they are only tiled on request.
    options = replace(options, detail="low") if options.detail == "auto" else options
    frames, omission = choose_frames(attached.video, attached.frames or DEFAULT_FRAMES)
    notes = (f"{omission} Raise [[frames]], or caption it to have each looked at.",) if omission else ()
    for frame in frames:
        yield f"\nFrame at {frame.seconds:.1f} s:"
        image = pipeline.prepare(frame.rgb, options)
        yield replace(image, notes=image.notes + notes, reread=None)  # or every frame would stay in memory
    yield "\n\n"


@dataclass
class Turn:
    question: Message
    reply: str | None  # None if it was not answered


def chat_prompt(system: str | None, earlier: Iterable[Turn], question: Message) -> list[Message]:
    """A turn without a reply is left out, with its images."""
    pairs = ((turn.question, Message("assistant", (turn.reply,))) for turn in earlier if turn.reply is not None)
    return [*([Message("system", (system,))] if system else []), *chain.from_iterable(pairs), question]
