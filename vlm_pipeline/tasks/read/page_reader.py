"""Reads a page, holds the result against its ink and its text layer, and reads again what does not fit."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from statistics import median
from typing import Any

from vlm_pipeline.pipeline import Pipeline
from vlm_pipeline.tasks.read.blocks import FURNITURE, Block, Box, insert_in_order
from vlm_pipeline.tasks.read.corrections import apply_layer, disagreement
from vlm_pipeline.tasks.read.page import PageImage
from vlm_pipeline.tasks.read.page_model import Collect, PageModel
from vlm_pipeline.tasks.read.triage import triage

LETTERS_PER_MARK = 1.15  # until the page's own blocks tell. Neighbouring letters touch
DOUBTFUL, WRONG = 1.35, 2.0  # times more or fewer letters than a block's ink suggests
DOUBTFUL_BESIDE_LAYER = 1.12  # which tells the very letters
SLACK = 30  # letters, by which a box that is a little off may change the count
MIN_MISSED_MARKS, MIN_PICTURE_MARKS = 8, 120
PARAGRAPH_MARKS = 600  # a larger region may have a structure of its own
SCRAP_LETTERS, MIN_SCRAPS = 20, 12
MAX_REGIONS = 16  # that are read again on one page
COPIED_TEXT = 40  # characters, from which a cell or block that repeats its neighbour is suspect


class PageReader:
    def __init__(self, page: PageImage, pipeline: Pipeline, collect: Collect, prompt: str | None) -> None:
        self._notes: list[str] = []
        self._page, self._ink = page, page.ink
        self._model = PageModel(page, pipeline, collect, prompt, self._notes)
        self._problems: list[str] = []
        self._letters_per_mark, self._regions_left = LETTERS_PER_MARK, MAX_REGIONS

    def read(self, number: int) -> dict[str, Any]:
        blocks: list[Block] = []
        parts, method = triage(self._page), "model"
        if self._ink.is_blank and not self._page.visible:
            method = "blank"
        elif parts and not parts.band:
            method, blocks = "text-layer", parts.above
        elif not self._model.gives_boxes:
            blocks = self._without_boxes()
        elif parts and parts.band:
            blocks = [*parts.above, *self._checked(self._read_part(parts.band), parts.band), *parts.below]
        else:
            read = [block for band in self._page.bands() for block in self._printed(self._model.blocks(band))]
            blocks = self._checked(read, self._ink.page)
        records = [self._page.record(block, number) for block in blocks if not block.is_empty]
        said = {"method": method, "problems": self._problems, "notes": list(dict.fromkeys(self._notes))}
        return self._page.size() | said | {"blocks": records}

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

    def _checked(self, blocks: list[Block], region: Box) -> list[Block]:
        counts = [(each.letters, self._ink.count_in(each.box)) for each in blocks if each.kind == "text"]
        if len(ratios := [letters / marks for letters, marks in counts if marks > 100]) >= 3:
            self._letters_per_mark = min(max(median(ratios), 1), 2.5)
        blocks = [new for block in self._gathered(blocks) for new in self._mended(block) if not new.is_empty]
        self._use_layer(blocks, region)
        self._read_missed(blocks, region)
        for before, block in pairwise(blocks):
            # The model runs on past a paragraph's end, and then reads the next one in its own right.
            if len(block.text) > COPIED_TEXT and block.text != before.text and not self._page.is_all_layer(before.box):
                before.text = before.text.removesuffix(block.text).rstrip()
            elif len(block.text) > COPIED_TEXT and not self._page.is_all_layer(
                both := Box.around([before.box, block.box])
            ):
                block.text = "" if self._misfit([before], both) < self._misfit([before, block], both) else block.text
        return blocks

    def _gathered(self, blocks: list[Block]) -> list[Block]:
        """In a long run of scraps, as on a receipt, the model loses its place. It does better as a table."""
        gathered = []
        for is_scrap, group in groupby(blocks, lambda each: each.kind == "text" and each.letters <= SCRAP_LETTERS):
            run = list(group)
            if is_scrap and len(run) >= MIN_SCRAPS:
                box = self._ink.padded(Box.around(each.box for each in run), 1)
                # Its boxes drift too, so the region runs on to the next block.
                below = (each.box.top for each in blocks if each not in run and each.box.top > box.bottom)
                box = box._replace(bottom=min(below, default=self._ink.content().bottom))
                table = self._model.table(box)
                run = table if self._misfit(table, box) <= DOUBTFUL else run
                if not self._page.is_all_layer(box):
                    self._complain("Many short lines were read, which may be repeated, missing or out of order", box)
            gathered += run
        return gathered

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
            block.kind != "table" and self._page.is_all_layer(block.box)
        ):
            return [block]
        best = [self._without_copies(block)]
        limit = DOUBTFUL_BESIDE_LAYER if self._page.is_all_layer(block.box) else DOUBTFUL
        for attempt in self._second_readings(block):
            if self._misfit(best, block.box) <= limit or self._regions_left <= 0:
                break
            self._regions_left -= 1
            best = min(best, list(map(self._without_copies, attempt())), key=lambda each: self._misfit(each, block.box))
        if self._misfit(best, block.box) <= WRONG:
            return best
        if self._page.is_all_layer(block.box):
            self._notes.append("The model could not read a table, so its lines are given as text.")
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
            yield lambda: [
                replace(block, text=each.text, is_cut=each.is_cut)
                for each in self._model.paragraph(block.box, alone=True)
            ]
        yield lambda: self._read_part(region)

    def _read_part(self, region: Box) -> list[Block]:
        """Out of its page, the model takes any first or last line for a running head."""
        blocks = self._printed(self._model.blocks(region))
        return [replace(each, kind=self._page.kind_of(each.box)) if each.kind in FURNITURE else each for each in blocks]

    def _first_readings(self, region: Box) -> Iterator[list[Block]]:
        """Of print that no block covers. The model derails on a few words alone, unless their box is given."""
        if self._ink.count_in(region) > PARAGRAPH_MARKS:
            yield self._read_part(self._ink.padded(region, 0.8))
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

    def _use_layer(self, blocks: list[Block], region: Box) -> None:
        for table, skipped, numbers in apply_layer(self._page, blocks, region):
            if skipped:
                self._notes.append("The model left lines out of a table, so they are given as text after it.")
            if numbers:
                self._complain(f"A table lacks {', '.join(numbers[:10])}{' and more' * (len(numbers) > 10)}", table.box)

    def _read_missed(self, blocks: list[Block], within: Box) -> None:
        regions = list(filter(within.holds, self._uncovered([each for each in blocks if each.kind != "picture"])))
        # One that is full of print is a receipt or a form, whatever the model takes it for.
        pictures = [
            picture.box
            for picture in blocks
            if picture.kind == "picture"
            and sum(self._ink.count_in(each) for each in regions if picture.box.holds(each)) < 2 * MIN_PICTURE_MARKS
        ]
        for region in regions:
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
        covered = [self._ink.padded(each.box, 0.7) for each in blocks] + [
            word.box.grown(2) for word in self._page.visible if word.is_trusted
        ]
        return [box for box in self._ink.text_outside(covered) if self._ink.count_in(box) >= MIN_MISSED_MARKS]

    def _expected_letters(self, box: Box) -> float:
        if self._page.is_all_layer(box):
            return sum(sum(map(str.isalnum, word.text)) for word in self._page.visible_in(box))
        return self._letters_per_mark * self._ink.count_in(box)

    def _misfit(self, blocks: Sequence[Block], box: Box) -> float:
        """1 if they have as many letters as are printed there. One that was cut off is wrong in any case."""
        letters, expected = sum(each.letters for each in blocks), self._expected_letters(box)
        if not letters:
            return math.inf if expected >= MIN_MISSED_MARKS else 1
        if self._page.is_all_layer(box):
            ratio = disagreement(blocks, self._page.visible_in(box))
        else:
            slack = min(max(expected, SLACK / 2), SLACK)
            ratio = (max(letters, expected) + slack) / (min(letters, expected) + slack)
        return ratio + WRONG * any(each.is_cut for each in blocks)

    def _complain(self, what: str, box: Box) -> None:
        self._problems.append(f"{what}, in the box {[round(side) for side in self._page.place(box)]}.")
