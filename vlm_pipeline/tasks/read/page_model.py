"""The ways in which a model is asked about a page, or a part of one."""

from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import replace

from vlm_pipeline.answers import Answer, Chunk, Chunks, Stream
from vlm_pipeline.errors import InputError, ModelError
from vlm_pipeline.messages import Message, PromptImage
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.options.model import READING_MODEL
from vlm_pipeline.pipeline import Pipeline
from vlm_pipeline.tasks.read.blocks import Block, Box
from vlm_pipeline.tasks.read.doctags import is_looping, opening_of, parse_doctags
from vlm_pipeline.tasks.read.markdown_blocks import parse_markdown
from vlm_pipeline.tasks.read.page import TILE, PageImage
from vlm_pipeline.tasks.read.text_layer import draft_of, lines_of

Collect = Callable[[Stream], Answer]

PAGE_PROMPT, TABLE_PROMPT = "Convert this page to docling.", "Convert table to OTSL."
MARKDOWN_PROMPT = (
    "Transcribe this page as Markdown, in reading order. Write tables with pipes and formulas between $$. "
    "Leave out running heads and page numbers, and add nothing."
)
VIEW_TOKENS = 64
BASE_TOKENS, TOKENS_PER_MARK = 300, 2.5  # an answer's limit. A table of digits takes about 1.5 for each
_WHOLE_TABLE = "<otsl><loc_0><loc_0><loc_500><loc_500>"
_FIRST_CELL = "<ched>"


def check_model(pipeline: Pipeline, prompt: str | None) -> None:
    if pipeline.vision is None:
        raise ModelError(f"{pipeline.name} cannot read pages. Use {READING_MODEL}, or another vision model.")
    if prompt is not None and pipeline.decoder.writes_doctags:
        raise InputError(f"{pipeline.name} knows only its own prompts. Drop [[prompt]], or change the model.")


class PageModel:
    def __init__(
        self, page: PageImage, pipeline: Pipeline, collect: Collect, prompt: str | None, notes: list[str]
    ) -> None:
        self.gives_boxes = pipeline.decoder.writes_doctags
        self._page, self._pipeline, self._collect, self._prompt, self._notes = page, pipeline, collect, prompt, notes
        self._shown: list[tuple[PromptImage, Box]] = []
        self._empty_tables: dict[Block, tuple[PromptImage, Box, str]] = {}  # with the answer up to each

    def markdown(self, region: Box) -> tuple[list[Block], bool]:
        """And whether the model came to an end."""
        image = self._pipeline.prepare(self._page.crop(region), ImageOptions())
        answer = self._ask(image, self._prompt or self._family_prompt() or MARKDOWN_PROMPT, region)
        return parse_markdown(answer.text, region), answer.finish_reason == "stop"

    def blocks(self, region: Box) -> list[Block]:
        """One that was cut off is left out, unless it is a table, so that its print counts as unread."""
        image, shown = self._show(region)
        self._shown.append((image, shown))
        text = self._ask(image, PAGE_PROMPT, region, stop="</doctag>").text
        found = [each for each in parse_doctags(text, shown) if each.is_closed or each.block.kind == "table"]
        for each in found:
            each.block.is_cut = not each.is_closed
            if each.block.kind == "table" and not each.block.cells:
                self._empty_tables[each.block] = image, shown, text[: each.start]
        return [each.block for each in found]

    def continued_table(self, table: Block) -> list[Block]:
        """The same answer, but with a first cell where the model closed the table. The page is still in the caches."""
        image, shown, start = self._empty_tables[table]
        return self._one_block(image, shown, PAGE_PROMPT, table.box, start, "otsl")

    def paragraph(self, box: Box, *, alone: bool) -> list[Block]:
        """The answer is begun with this box, on the page as it was first shown, or else on the box `alone`."""
        seen = [each for each in self._shown if each[1].holds(box)]
        image, shown = self._show(self._page.ink.padded(box, 0.8)) if alone or not seen else seen[0]
        return self._one_block(image, shown, PAGE_PROMPT, box, "<doctag>" + opening_of("text", box, shown), "text")

    def table(self, region: Box) -> list[Block]:
        image, _ = self._show(region)
        return self._one_block(image, region, TABLE_PROMPT, region, _WHOLE_TABLE, "otsl")

    def _one_block(self, image: PromptImage, shown: Box, prompt: str, box: Box, start: str, tag: str) -> list[Block]:
        """The one that `start` ends by opening."""
        answer = self._ask(image, prompt, box.grown(1), start + _FIRST_CELL * (tag == "otsl"), f"</{tag}>")
        found = (each.block for each in parse_doctags(answer.text, shown) if each.start == len(start))
        return [replace(block, is_cut=answer.finish_reason != "stop") for block in found]

    def _family_prompt(self) -> str:
        return self._pipeline.vision.processor.page_prompt if self._pipeline.vision else ""

    def _show(self, region: Box) -> tuple[PromptImage, Box]:
        sheet, shown = self._page.sheet(region)
        views = sheet.shape[0] * sheet.shape[1] // TILE**2 + 1
        return self._pipeline.prepare(sheet, ImageOptions(detail="high", max_image_tokens=views * VIEW_TOKENS)), shown

    def _ask(self, image: PromptImage, prompt: str, region: Box, start: str = "", stop: str = "") -> Answer:
        lines = lines_of(word for word in self._page.words if region.holds(word.box))
        options = GenerationOptions(
            max_new_tokens=BASE_TOKENS + round(TOKENS_PER_MARK * self._page.ink.count_in(region)),
            answer_start=start,
            stop=(stop,) if stop else (),
            draft=draft_of(lines, self.gives_boxes) if self._pipeline.decoder.is_steerable else "",
        )
        stream = self._pipeline.respond([Message("user", (image, prompt))], options)
        answer = self._collect(stream.through(_until_loop) if self.gives_boxes else stream)
        if answer.finish_reason == "cancelled":
            raise CancelledError
        self._notes += answer.notes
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
