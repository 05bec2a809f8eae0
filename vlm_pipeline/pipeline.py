"""The one path from images and text to an answer: read, fit, encode, decode."""

from concurrent.futures import CancelledError
from contextlib import closing, suppress
from dataclasses import replace
from threading import Event
from time import perf_counter
from weakref import WeakKeyDictionary

import numpy as np

from vlm_pipeline.answers import Answer, Chunk, Chunks, Stream
from vlm_pipeline.decoders.asker import Asker, Strategy
from vlm_pipeline.decoders.base import Decoder
from vlm_pipeline.encoders.base import Embeddings
from vlm_pipeline.encoders.normalise import choose_preset
from vlm_pipeline.encoders.orientation import quarter_turns
from vlm_pipeline.encoders.strips import in_strips
from vlm_pipeline.encoders.vision import Vision, fingerprint
from vlm_pipeline.errors import InputError, Notice
from vlm_pipeline.images import Rgb
from vlm_pipeline.images.reading import ImageSource, Page, read_image
from vlm_pipeline.messages import Prompt, PromptImage, images_in
from vlm_pipeline.models.loading import load_parts
from vlm_pipeline.models.resolver import display_name
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.runtime.progress import Progress, silent


class Pipeline:
    """Safe to share between threads: concurrent requests are decoded together."""

    def __init__(self, name: str, decoder: Decoder, vision: Vision | None) -> None:
        self.name = name
        self.decoder = decoder
        self.vision = vision
        self.embeddings: WeakKeyDictionary[PromptImage, Embeddings] = WeakKeyDictionary()

    @classmethod
    def load(cls, options: ModelOptions, progress: Progress = silent) -> "Pipeline":
        return cls(display_name(options.model), *load_parts(options, progress))

    def prepare(self, source: ImageSource | Page, options: ImageOptions, started: float | None = None) -> PromptImage:
        """Read and fit an image. Cheap beside encoding, which waits until a prompt needs it.

        `started` is the `perf_counter` at which a caller that decoded it began to.
        """
        processor, started = self._require_vision().processor, started or perf_counter()
        page = source if isinstance(source, Page) else Page(read_image(source), 1, 1)
        rgb, notes = _make_readable(page.rgb)
        is_glance = options.detail == "low"
        if options.detail == "auto":
            options = replace(options, detail=self._require_vision().auto_detail)
        views = processor.view(rgb, options)
        norm = choose_preset(options, processor.norm)
        down, across = (page.reduction * rgb.shape[axis] / views.pixels[-1].shape[axis] for axis in (0, 1))
        blank = self._require_vision().find_blank(page.rgb)
        key, seconds = fingerprint(views, norm), perf_counter() - started
        return PromptImage(
            views, norm, key, seconds, (across, down), notes, page.again(), is_glance, blank, page.is_pdf
        )

    def embed(self, image: PromptImage, cancel: Event | None = None) -> Embeddings:
        """Kept for as long as the image is, so that later turns do not encode it again. May raise `CancelledError`."""
        if image not in self.embeddings:
            self.embeddings[image] = self._require_vision().embed(image.views, image.norm, image.key, cancel or Event())
        return self.embeddings[image]

    def respond(self, prompt: Prompt, options: GenerationOptions, strategy: Strategy = Asker.start) -> Stream:
        """Answer a prompt. A strategy may ask the decoder several times, and put one answer together.

        A bad request fails here, at the call. The work starts when the stream is first read.
        """
        cancel = Event()
        chunks = strategy(Asker(self.decoder, cancel, self.embed), prompt, options)
        # A prompt that fits can hold an image without its pixels only in a turn that the decoder leaves out.
        images = [image for image in images_in(prompt) if image.views.pixels]
        return Stream(self._run(images, chunks, cancel), cancel)

    def close(self) -> None:
        self.decoder.close()
        if self.vision:
            self.vision.encoder.close()

    def _run(self, images: list[PromptImage], chunks: Chunks, cancel: Event) -> Chunks:
        with closing(chunks):
            read = sum(image.read_seconds for image in images if image not in self.embeddings)
            started = perf_counter()
            with suppress(CancelledError):
                for image in images:
                    self.embed(image, cancel)
            encode = perf_counter() - started
            if cancel.is_set():
                yield Chunk("", Answer(text="", finish_reason="cancelled", prompt_tokens=0, completion_tokens=0))
                return
            for chunk in chunks:
                if (answer := chunk.answer) is None:
                    yield chunk
                    continue
                notes = dict.fromkeys((*(note for image in images for note in image.notes), *answer.notes))
                answer = replace(
                    answer,
                    timings=replace(answer.timings, read=read, encode=encode),
                    images=tuple(str(image.views) for image in images),
                    scales=tuple(image.scale for image in images),
                    notes=tuple(map(Notice, notes)),
                )
                yield replace(chunk, answer=answer)

    def _require_vision(self) -> Vision:
        if self.vision is None:
            raise InputError(
                f"{self.name} has no vision encoder, so it cannot see images. "
                "Add [[vision_encoder]], or use a vision model such as smolvlm-500m."
            )
        return self.vision


def _make_readable(rgb: Rgb) -> tuple[Rgb, tuple[str, ...]]:
    """Turn a scan upright and fold a very tall image. Returns the image and a note for each change."""
    notes = []
    if turns := quarter_turns(rgb):
        rgb = np.ascontiguousarray(np.rot90(rgb, turns))
        notes.append(f"A scan was turned {90 * turns} degrees anticlockwise, to read it upright.")
    rgb, strips = in_strips(rgb)
    if strips:
        arranged = f"in {strips} strips side by side, " if strips > 1 else ""
        notes.append(f"A very tall image was shown {arranged}with its empty stretches shortened.")
    return rgb, tuple(notes)
