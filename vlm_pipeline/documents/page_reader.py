"""Reads a page, holds the result against its ink and its text layer, and reads again what does not fit."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import median
from typing import Any

from vlm_pipeline.documents.blocks import FURNITURE, Block, Box, insert_in_order
from vlm_pipeline.documents.corrections import correct, words_not_in
from vlm_pipeline.documents.page import PageImage
from vlm_pipeline.documents.page_model import Collect, PageModel
from vlm_pipeline.documents.prose_layout import blocks_of, prose_blocks
from vlm_pipeline.documents.text_layer import Word, joined, lines_of
from vlm_pipeline.pipeline import Pipeline

LETTERS_PER_MARK = 1.15  # until the page's own blocks tell. Neighbouring letters touch
DOUBTFUL, WRONG = 1.35, 2.0  # times more or fewer letters than a block's ink suggests
DOUBTFUL_BESIDE_LAYER = 1.1  # which tells the very number
SLACK = 30  # letters, by which a box that is a little off may change the count
MIN_MISSED_MARKS, MIN_PICTURE_MARKS = 8, 120
PARAGRAPH_MARKS = 600  # a larger region may have a structure of its own
MAX_REGIONS = 16  # that are read again on one page
COPIED_TEXT = 40  # characters, from which a cell or block that repeats its neighbour is suspect


class PageReader:
    def __init__(self, page: PageImage, pipeline: Pipeline, collect: Collect, prompt: str | None) -> None:
        self.notes: list[str] = []
        self._page, self._ink = page, page.ink
        self._model = PageModel(page, pipeline, collect, prompt, self.notes)
        self._trusted = [word for word in page.words if word.is_trusted]
        self._problems: list[str] = []
        self._letters_per_mark, self._regions_left = LETTERS_PER_MARK, MAX_REGIONS

    def read(self, number: int) -> dict[str, Any]:
        visible = [word for word in self._page.words if word.is_visible]
        blocks: list[Block] | None = []
        method = "blank"
        if visible or not self._ink.is_blank:
            method, blocks = "text-layer", prose_blocks(visible, self._page.graphics)
        if blocks is None:
            method, blocks = "model", self._with_boxes(visible) if self._model.gives_boxes else self._without_boxes()
        records = [
            self._page.record(block, number) for block in blocks if block.kind == "picture" or block.text or block.cells
        ]
        return self._page.size() | {"method": method, "problems": self._problems, "blocks": records}

    def _without_boxes(self) -> list[Block]:
        blocks = []
        for band in self._page.bands():
            read, is_whole = self._model.markdown(band)
            if not is_whole:
                self._problems.append("The model's answer was cut off, or began to repeat itself.")
            elif self._misfit(read, band) > DOUBTFUL:
                self._complain("The model wrote more or less than is printed", band)
            blocks += read
        return blocks

    def _with_boxes(self, visible: Sequence[Word]) -> list[Block]:
        blocks = [block for band in self._page.bands() for block in self._printed(self._model.blocks(band))]
        counts = [(each.letters, self._ink.count_in(each.box)) for each in blocks if each.kind == "text"]
        if len(ratios := [letters / marks for letters, marks in counts if marks > 100]) >= 3:
            self._letters_per_mark = min(max(median(ratios), 1), 2.5)
        blocks = [new for block in blocks for new in self._mended(block)]
        self._use_layer(blocks, visible)
        self._read_missed(blocks)
        for before, block in pairwise(blocks):
            # The model runs on past a paragraph's end, and then reads the next one in its own right.
            if len(block.text) > COPIED_TEXT and block.text != before.text and not self._is_all_layer(before.box):
                before.text = before.text.removesuffix(block.text).rstrip()
        return blocks

    def _printed(self, blocks: Sequence[Block]) -> Iterator[Block]:
        """Without blocks on blank paper, and second readings of one place."""
        for at, block in enumerate(blocks):
            is_copy = any(
                each.kind == block.kind and each.box.holds(block.box) and block.box.holds(each.box)
                for each in blocks[:at]
            )
            if self._ink.touches(self._ink.padded(block.box, 0.5)) and not is_copy:
                yield block

    def _mended(self, block: Block) -> list[Block]:
        if block.kind in ("picture", "formula", *FURNITURE) or (
            block.kind != "table" and self._is_all_layer(block.box)
        ):
            return [block]
        best, limit = (
            [self._without_copies(block)],
            DOUBTFUL_BESIDE_LAYER if self._is_all_layer(block.box) else DOUBTFUL,
        )
        for attempt in self._second_readings(block):
            if self._misfit(best, block.box) <= limit or self._regions_left <= 0:
                break
            self._regions_left -= 1
            best = min(best, list(map(self._without_copies, attempt())), key=lambda each: self._misfit(each, block.box))
        if self._misfit(best, block.box) <= WRONG:
            return best
        if self._is_all_layer(block.box):
            self.notes.append("The model could not read a table, so its lines are given as text.")
            return []
        self._complain(
            f"The text of a {block.kind.replace('text', 'paragraph').replace('_', ' ')} is missing or invented",
            block.box,
        )
        return best

    def _second_readings(self, block: Block) -> Iterator[Callable[[], list[Block]]]:
        region = self._ink.padded(block.box, 1)
        if block.kind == "table":
            if not block.cells:
                yield lambda: self._model.continued_table(block)
            yield lambda: self._model.table(region)
        else:
            yield lambda: [replace(block, text=each.text) for each in self._model.paragraph(block.box, alone=True)]
        yield lambda: self._read_alone(region)

    def _read_alone(self, region: Box) -> list[Block]:
        """Out of its page, the model takes any first or last line for a running head."""
        blocks = [each for each in self._printed(self._model.blocks(region)) if each.kind != "picture"]
        return [replace(each, kind=self._page.kind_of(each.box)) if each.kind in FURNITURE else each for each in blocks]

    def _first_readings(self, region: Box) -> Iterator[list[Block]]:
        """Of print that no block covers. The model derails on a few words alone, unless their box is given."""
        if self._ink.count_in(region) > PARAGRAPH_MARKS:
            yield self._read_alone(self._ink.padded(region, 0.8))
        for alone in (False, True):
            yield [
                replace(each, kind=self._page.kind_of(region)) for each in self._model.paragraph(region, alone=alone)
            ]

    def _without_copies(self, table: Block) -> Block:
        """The model fills empty cells from their neighbours."""
        if table.cells and table.letters > 1.1 * self._expected_letters(table.box):
            for before, cell in reversed(list(pairwise(table.cells))):
                if (
                    cell.row == before.row
                    and len(cell.text) > COPIED_TEXT
                    and cell.text[:COPIED_TEXT] == before.text[:COPIED_TEXT]
                ):
                    cell.text = ""
        return table

    def _use_layer(self, blocks: list[Block], visible: Sequence[Word]) -> None:
        words_in: dict[Block | None, list[Word]] = {}
        for word in visible:
            words_in.setdefault(_owner(blocks, word), []).append(word)
        for block in blocks:
            words = words_in.get(block, [])
            if block.kind == "picture":
                block.text = joined(line.text for line in lines_of(word for word in words if word.is_trusted))
            elif words:
                correct(block, words, self._is_all_layer(block.box))
                if block.cells and (skipped := words_not_in(block, words)):
                    words_in.setdefault(None, []).extend(skipped)
                    self.notes.append("The model left lines out of a table, so they are given as text after it.")
            elif self._is_all_layer(block.box):  # its words belong to a neighbour
                block.text, block.cells = "", []
        lines = lines_of(visible)
        missed = {word for word in words_in.get(None, ()) if word.is_trusted}
        parts = [
            line
            if missed.issuperset(line.words)
            else replace(line, words=[each for each in line.words if each in missed])
            for line in lines
        ]
        for block in blocks_of([line for line in parts if line.words], lines, self._ink.page) if missed else ():
            insert_in_order(blocks, block)

    def _read_missed(self, blocks: list[Block]) -> None:
        pictures = [each.box for each in blocks if each.kind == "picture"]
        for region in self._uncovered([each for each in blocks if each.kind != "picture"]):
            is_pictured = any(box.holds(region) for box in pictures)
            if is_pictured and self._ink.count_in(region) < MIN_PICTURE_MARKS:
                continue
            self._regions_left -= 1
            found: list[Block] = []
            for attempt in self._first_readings(region) if self._regions_left >= 0 else ():
                found = min(found, attempt, key=lambda each: self._misfit(each, region))
                if self._misfit(found, region) <= DOUBTFUL:
                    break
            found = found if self._misfit(found, region) <= WRONG else []
            for block in found:
                insert_in_order(blocks, block)
            if not found and not is_pictured and self._page.kind_of(region) not in FURNITURE:
                self._complain("Print was left unread", region)

    def _uncovered(self, blocks: Sequence[Block]) -> list[Box]:
        covered = [self._ink.padded(each.box, 0.7) for each in blocks] + [word.box.grown(2) for word in self._trusted]
        return [box for box in self._ink.text_outside(covered) if self._ink.count_in(box) >= MIN_MISSED_MARKS]

    def _is_all_layer(self, box: Box) -> bool:
        words = [word for word in self._page.words if word.is_visible and box.holds(word.box)]
        drawn = self._page.graphics.count_in(box)
        return (
            bool(words)
            and sum(word.is_trusted for word in words) > 0.8 * len(words)
            and drawn <= 0.1 * self._ink.count_in(box)
        )

    def _expected_letters(self, box: Box) -> float:
        if self._is_all_layer(box):
            return sum(
                sum(map(str.isalnum, word.text)) for word in self._page.words if word.is_visible and box.holds(word.box)
            )
        return self._letters_per_mark * self._ink.count_in(box)

    def _misfit(self, blocks: Sequence[Block], box: Box) -> float:
        """1 if they have as many letters as are printed there."""
        letters, expected = sum(each.letters for each in blocks), self._expected_letters(box)
        if not letters:
            return math.inf if expected >= MIN_MISSED_MARKS else 1
        return (max(letters, expected) + SLACK) / (min(letters, expected) + SLACK)

    def _complain(self, what: str, box: Box) -> None:
        self._problems.append(f"{what}, in the box {[round(side) for side in self._page.place(box)]}.")


def _owner(blocks: Sequence[Block], word: Word) -> Block | None:
    """The smallest block that holds it, or else that nearly does."""
    for reach in (0, 0.6 * word.size):
        if holders := [block for block in blocks if block.box.grown(reach).holds(word.box)]:
            return min(holders, key=lambda block: block.box.width * block.box.height)
    return None
