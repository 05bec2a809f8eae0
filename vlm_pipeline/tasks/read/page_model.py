"""The ways in which a model is asked about a page, or a part of one."""

import math
from collections.abc import Iterator
from concurrent.futures import CancelledError
from functools import cached_property
from itertools import pairwise

import cv2
import numpy as np

from vlm_pipeline.answers import Answer, Chunk, Chunks
from vlm_pipeline.encoders.geometry import resize
from vlm_pipeline.errors import InputError, ModelError
from vlm_pipeline.images import Rgb
from vlm_pipeline.images.boxes import Box
from vlm_pipeline.messages import Message, PromptImage
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.options.model import READING_MODEL
from vlm_pipeline.pipeline import Pipeline
from vlm_pipeline.tasks.base import Requests
from vlm_pipeline.tasks.read.blocks import Block
from vlm_pipeline.tasks.read.doctags import is_looping, opening_of, parse_doctags
from vlm_pipeline.tasks.read.markdown_blocks import parse_markdown
from vlm_pipeline.text_layer.ink import Ink

PAGE_PROMPT, TABLE_PROMPT = "Convert this page to docling.", "Convert table to OTSL."
FORMULA_PROMPT = "Convert formula to LaTeX."
MARKDOWN_PROMPT = (
    "Transcribe this page as Markdown, in reading order. Write tables with pipes and formulas between $$. "
    "Leave out running heads and page numbers, and add nothing."
)
TILE, MAX_TILES, VIEW_TOKENS = 512, 4, 64  # A DocTags model's pixels along a tile, tiles along a side, and tokens.
PRINT_PIXELS = 17  # The height that small letters get. With half of it they are still read, but lines are skipped.
MAX_ASPECT = 2.2  # A taller page, such as a receipt, is read in bands.
BASE_TOKENS, TOKENS_PER_MARK = 300, 2.5  # An answer's limit. A table of digits takes about 1.5 for each.


def check_model(pipeline: Pipeline, prompt: str | None) -> None:
    """Refuse a model that cannot read, or cannot follow the prompt."""
    if pipeline.vision is None:
        raise ModelError(f"{pipeline.name} cannot read pages. Use {READING_MODEL}, or another vision model.")
    if prompt is not None and pipeline.decoder.writes_doctags:
        raise InputError(f"{pipeline.name} knows only its own prompts. Drop [[prompt]], or change the model.")


class PageModel:
    """The model and one upright page. The model is loaded when it is first asked something."""

    def __init__(self, rgb: Rgb, requests: Requests) -> None:
        self.notes: list[str] = []
        self.was_asked = False
        self._rgb, self._requests = rgb, requests

    @cached_property
    def ink(self) -> Ink:
        return Ink(self._rgb)

    def bands(self) -> Iterator[Box]:
        """The page without its margins, in as many parts as its height needs."""
        content = self.ink.content()
        count = math.ceil(content.height / max(MAX_ASPECT * content.width, 100 * self.ink.print_height(content)))
        step = content.height / count
        cuts = [self.ink.gap_near(content.top + step * at, step / 8) for at in range(1, count)]
        for top, bottom in pairwise([content.top, *cuts, content.bottom]):
            yield content._replace(top=top, bottom=bottom)

    def markdown(self, region: Box, prompt: str | None, draft: str) -> tuple[list[Block], bool]:
        """What a model that writes no DocTags reads, and whether it came to an end."""
        pipeline = self._requests.pipeline
        image = pipeline.prepare(np.ascontiguousarray(self._rgb[region.slices]), ImageOptions())
        own_prompt = pipeline.vision.processor.page_prompt if pipeline.vision else ""
        answer = self._ask(image, prompt or own_prompt or MARKDOWN_PROMPT, region, draft=draft)
        return parse_markdown(answer.text, region), answer.finish_reason == "stop"

    def blocks(self, region: Box) -> list[Block]:
        """The blocks of a region. One that was cut off is left out, so that its print counts as unread."""
        image, shown = self._show(region)
        answer = self._ask(image, PAGE_PROMPT, region, stop="</doctag>")
        return [each.block for each in parse_doctags(answer.text, shown) if each.is_closed]

    def paragraph(self, box: Box) -> Block | None:
        """The model derails on a few words alone, unless its answer is begun with their box."""
        return self._one_block(box, PAGE_PROMPT, "text")

    def table(self, box: Box) -> Block | None:
        return self._one_block(box, TABLE_PROMPT, "otsl")

    def formula(self, box: Box) -> Block | None:
        return self._one_block(box, FORMULA_PROMPT, "formula")

    def _one_block(self, box: Box, prompt: str, tag: str) -> Block | None:
        """None if the answer was cut off or is empty."""
        region = box.grown(0.8 * self.ink.print_height(box)).within(self.ink.page)
        image, shown = self._show(region)
        start = "<doctag>" * (tag == "text") + opening_of(tag, box, shown) + "<ched>" * (tag == "otsl")
        answer = self._ask(image, prompt, region, start, f"</{tag}>")
        block = parse_doctags(answer.text, shown)[0].block
        return block if answer.finish_reason == "stop" and not block.is_empty else None

    def _show(self, region: Box) -> tuple[PromptImage, Box]:
        sheet, shown = self._sheet(region)
        views = sheet.shape[0] * sheet.shape[1] // TILE**2 + 1
        options = ImageOptions(detail="high", max_image_tokens=views * VIEW_TOKENS)
        return self._requests.pipeline.prepare(sheet, options), shown

    def _sheet(self, box: Box) -> tuple[Rgb, Box]:
        """A region at as few whole tiles as its print needs, and the box that they show."""
        scale = min(PRINT_PIXELS / self.ink.print_height(box), MAX_TILES * TILE / max(box.width, box.height))
        columns, rows = (max(math.ceil(side * scale / TILE - 0.15), 1) for side in (box.width, box.height))
        columns += columns * rows == 1  # The model reads only from tiles.
        # A small region is filled up with paper, where stretching would distort its letters.
        width, height = max(box.width, columns * TILE / scale / 1.6), max(box.height, rows * TILE / scale / 1.6)
        pixels = self._rgb[box.slices]
        paper = np.median(pixels[::7, ::7], axis=(0, 1)).tolist()
        below, beside = max(round(height) - pixels.shape[0], 0), max(round(width) - pixels.shape[1], 0)
        padded = cv2.copyMakeBorder(pixels, 0, below, 0, beside, cv2.BORDER_CONSTANT, value=paper)
        sheet = resize(np.asarray(padded, np.uint8), columns * TILE, rows * TILE)
        return sheet, Box(box.left, box.top, box.left + width, box.top + height)

    def _ask(
        self, image: PromptImage, prompt: str, region: Box, start: str = "", stop: str = "", draft: str = ""
    ) -> Answer:
        pipeline = self._requests.pipeline
        options = GenerationOptions(
            max_new_tokens=BASE_TOKENS + round(TOKENS_PER_MARK * self.ink.count_in(region)),
            answer_start=start,
            stop=(stop,) if stop else (),
            draft=draft if pipeline.decoder.is_steerable else "",
        )
        stream = pipeline.respond([Message("user", (image, prompt))], options)
        answer = self._requests.collect(stream.through(_until_loop) if pipeline.decoder.writes_doctags else stream)
        if answer.finish_reason == "cancelled":
            raise CancelledError
        self.was_asked = True
        self.notes += answer.notes
        return answer


def _until_loop(chunks: Chunks) -> Chunks:
    text = ""
    for chunk in chunks:
        text += chunk.text
        if "</" in chunk.text and is_looping(text):
            chunks.close()
            yield Chunk("", Answer(text=text, finish_reason="repetition", prompt_tokens=0, completion_tokens=0))
            return
        yield chunk
