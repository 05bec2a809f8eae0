"""Reads one page: its text layer is laid out, and the model is asked only for what that leaves open."""

from dataclasses import replace

from vlm_pipeline.errors import ModelError
from vlm_pipeline.images.reading import Page
from vlm_pipeline.options.model import READING_MODEL
from vlm_pipeline.tasks.base import Requests
from vlm_pipeline.tasks.read.backing import back, formula_confidence
from vlm_pipeline.tasks.read.blocks import FURNITURE, UNREADABLE, Block
from vlm_pipeline.tasks.read.layout.page import lay_out
from vlm_pipeline.tasks.read.model_alone import fits_ink, read_with_model_alone
from vlm_pipeline.tasks.read.options import ReadOptions
from vlm_pipeline.tasks.read.page_model import PageModel
from vlm_pipeline.tasks.read.records import Method, PageRecord, block_record
from vlm_pipeline.text_layer.building import text_layer_of

MAX_FORMULAS = 16  # That the model is asked about on one page.
MAX_DOUBTED = 0.25  # The share of a page's print that may be doubtful or unread before the page has a problem.
ILLEGIBLE = 0.7  # With this share, the reader has not understood the writing at all.
MAX_UNBACKED = 0.1  # The share of a page's words that a model which writes Markdown may add or leave out.
WRONG_AMOUNT = "The model wrote much more or less than is printed."


class PageReader:
    """Holds one page while it is read."""

    def __init__(self, page: Page, requests: Requests, options: ReadOptions) -> None:
        self._requests, self._options = requests, options
        self._layer = text_layer_of(page, requests.models.text_reader, options.text_layer)
        self._rgb = self._layer.frame.upright(page.rgb)
        self._model = PageModel(self._rgb, requests)
        self._problems: list[str] = []
        self._notes: list[str] = []

    def read(self, number: int) -> PageRecord:
        """The page's blocks, and what they lack."""
        layer = self._layer
        blocks = self._blocks()
        self._report_unread(blocks)
        _, _, width, height = layer.to_page(layer.frame.page)
        return {
            "page": number,
            "width": width,
            "height": height,
            "unit": layer.unit,
            "method": self._method(blocks),
            "problems": self._problems,
            "notes": list(dict.fromkeys(self._notes + self._model.notes)),
            "blocks": [block_record(block, layer, number) for block in blocks if not block.is_empty],
        }

    def _blocks(self) -> list[Block]:
        layer = self._layer
        if layer.lacks_reader and not layer.words and not len(self._model.ink.marks):
            return []
        # Without the reader, it is for the model to say what cannot be read.
        blocks = lay_out(replace(layer, unread=()) if layer.lacks_reader else layer, self._rgb)
        is_plain = not any(block.cells or block.is_maths for block in blocks) and self._method(blocks) != "reader"
        if self._options.prompt is None and is_plain and not layer.lacks_reader:
            return blocks
        if self._writes_markdown():
            return self._as_markdown(blocks) if len(self._model.ink.marks) else blocks
        if layer.lacks_reader:
            blocks = blocks if layer.words else []
            read_with_model_alone(self._model, blocks)
            is_marked = any(block.text == UNREADABLE for block in blocks)
            if not (layer.words or is_marked or fits_ink(self._model, blocks, self._model.ink.page)):
                self._problems.append(WRONG_AMOUNT)
        self._read_formulas(blocks)
        return blocks

    def _writes_markdown(self) -> bool:
        """The usual model is known to write DocTags without being loaded."""
        models = self._requests.models
        return models.options.model != READING_MODEL and not models.pipeline.decoder.writes_doctags

    def _read_formulas(self, blocks: list[Block]) -> None:
        formulas = [block for block in blocks if block.is_maths]
        if len(formulas) > MAX_FORMULAS:
            self._notes.append(f"Formulas after the first {MAX_FORMULAS} are given as plain characters.")
        for block in formulas[:MAX_FORMULAS]:
            try:
                read = self._model.formula(block.box)
            except ModelError as error:
                self._notes.append(f"Formulas are given as plain characters. {error}")
                return
            if read:
                confidence = formula_confidence(read.text, block.words)
                block.kind, block.words = "formula", [replace(read.words[0], box=block.box, confidence=confidence)]

    def _as_markdown(self, laid_out: list[Block]) -> list[Block]:
        """Such a model gives no boxes. Unless it was given a prompt, it must do as well as the text layer."""
        printed = [word for block in laid_out if block.kind not in FURNITURE for word in block.all_words]
        blocks, problems = [], []
        for band in self._model.bands():
            draft = " ".join(word.text for word in printed if band.holds(word.box))
            read, is_whole = self._model.markdown(band, self._options.prompt, draft)
            if not is_whole:
                problems.append("The model's answer was cut off, or began to repeat itself.")
            elif self._layer.lacks_reader and not fits_ink(self._model, read, band):
                problems.append(WRONG_AMOUNT)
            blocks += read
        if self._layer.lacks_reader:
            self._problems += dict.fromkeys(problems)
            return [replace(block, is_checked=False) for block in blocks]
        missing = [word.text for word in back(blocks, printed)]
        invented = sum(word.origin == "model" and word.is_doubtful for block in blocks for word in block.all_words)
        is_poor = problems or len(missing) + invented > MAX_UNBACKED * len(printed)
        if is_poor and self._options.prompt is None and not self._layer.unknown_script:
            self._notes.append("The model's text differed from what is printed, so the text layer's is given.")
            self._model.was_asked = False
            return laid_out
        if missing:
            problems.append(f"The model left out: {' '.join(missing[:20])}{' and more' * (len(missing) > 20)}.")
        self._problems += dict.fromkeys(problems)
        return blocks

    def _report_unread(self, blocks: list[Block]) -> None:
        words = [word for block in blocks if block.kind != "picture" for word in block.all_words]
        unread = sum(word.box.width for word in words if word.text == UNREADABLE)
        doubted = sum(word.box.width for word in words if word.is_doubtful and word.origin != "model")
        printed = sum(word.box.width for word in words)
        if self._layer.unknown_script or doubted > ILLEGIBLE * printed:
            self._problems.append(
                "Much of it is handwritten, blurred, or in a script that the text reader does not know. "
                "The reader knows Latin, Chinese and Japanese print."
            )
        elif unread and (self._layer.lacks_reader or not all(word.origin == "reader" for word in words)):
            self._problems.append("Some print was left unread. Its places are marked.")
        elif doubted > MAX_DOUBTED * printed:
            self._problems.append("Much of its print is hard to read. The doubtful words are marked.")

    def _method(self, blocks: list[Block]) -> Method:
        origins = [word.origin for block in blocks for word in block.all_words]
        if self._model.was_asked:
            return "model"
        if not blocks:
            return "blank"
        return "reader" if origins.count("reader") > origins.count("pdf") else "text-layer"
