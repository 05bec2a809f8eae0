"""The print of a document's pages as rows of cells, and stretches of it that know where they stand."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from rapidfuzz import fuzz

from vlm_pipeline.answers import FieldSource
from vlm_pipeline.images.boxes import Box
from vlm_pipeline.text_layer.layer import Line, TextLayer, Word, grouped

MAX_BLOCK_LINES = 6  # of one value, such as an address
_WIDE_SPACE = 1.4  # in font sizes
_NEAR_LINES = 2.0  # the widest gap between a cell and the one under it, in line heights


@dataclass(frozen=True, eq=False)
class Excerpt:
    """Printed text on one page."""

    text: str
    words: tuple[Word, ...]
    row: "PrintedRow"  # in which it begins

    @cached_property
    def box(self) -> Box:
        return Box.around([word.box for word in self.words])

    @property
    def confidence(self) -> float:
        return min(word.confidence for word in self.words)

    def source(self) -> FieldSource:
        return {"page": self.row.page, "box": list(self.row.layer.to_page(self.box)), "text": self.text}

    @staticmethod
    def joined(spans: Sequence["Excerpt"], separator: str = " ") -> "Excerpt":
        """The box is that of the spans on the first one's page."""
        first = spans[0]
        words = tuple(word for span in spans if span.row.page == first.row.page for word in span.words)
        return Excerpt(separator.join(span.text for span in spans), words, first.row)


class PrintedRow:
    """Lines that stand side by side. In `text`, a tab parts them."""

    def __init__(self, lines: Sequence[Line], index: int, page: int, layer: TextLayer) -> None:
        self.index, self.page, self.layer = index, page, layer
        self.cells = [Excerpt(" ".join(word.text for word in words), words, self) for words in _cells_of(lines)]
        self.text = "\t".join(cell.text for cell in self.cells)
        self._words = [word for line in lines for word in line.words]
        self._starts = list(accumulate((len(word.text) + 1 for word in self._words), initial=0))

    def span(self, start: int, end: int) -> Excerpt:
        """A stretch of `text`, with the whole words that it touches."""
        placed = zip(self._words, self._starts, strict=False)
        words = tuple(word for word, at in placed if at < end and at + len(word.text) > start)
        return Excerpt(self.text[start:end].replace("\t", " ").strip(), words, self)


class PrintedDocument:
    """The text layers of some pages, each with its number."""

    def __init__(self, pages: Sequence[tuple[int, TextLayer]]) -> None:
        self.pages = pages
        self.rows: list[PrintedRow] = []
        for number, layer in pages:
            for lines in layer.rows():
                self.rows.append(PrintedRow(lines, len(self.rows), number, layer))

    @cached_property
    def text(self) -> str:
        return "\n".join(row.text for row in self.rows)

    @property
    def lacks_reader(self) -> bool:
        """Whether a page needed the text reader, which was not there."""
        return any(layer.lacks_reader for _, layer in self.pages)

    @property
    def is_partly_unread(self) -> bool:
        """Then a value that is not found may be printed all the same."""
        return self.lacks_reader or any(layer.unknown_script for _, layer in self.pages)

    def may_hold(self, text: str) -> bool:
        """Whether figures that no candidate matches may be printed all the same: misread, or in an unknown form."""
        is_unclear = any(
            word.is_doubtful and any(map(str.isdigit, word.text)) for each in self.cells() for word in each.words
        )
        has_gaps = self.is_partly_unread or any(layer.unread for _, layer in self.pages)
        return is_unclear or has_gaps or squeezed(text) in squeezed(self.text)

    def cells(self) -> Iterator[Excerpt]:
        for row in self.rows:
            yield from row.cells

    def above(self, span: Excerpt) -> Excerpt | None:
        """The cell just over a span."""
        return self._neighbour(span, -1)

    def below(self, span: Excerpt) -> Excerpt | None:
        """The cell just under a span."""
        return self._neighbour(span, 1)

    def find(self, text: str) -> tuple[Excerpt, float] | None:
        """The whole words that are most like a text, along a row or down a column, and their likeness up to 100."""
        wanted = squeezed(text)
        if not wanted:
            return None
        best: tuple[Excerpt, float] | None = None
        for letters, owners, words in self._passages:
            match = fuzz.partial_ratio_alignment(wanted, letters, score_cutoff=60)
            if match is None or match.dest_end == match.dest_start:
                continue
            span = Excerpt.joined(words[owners[match.dest_start] : owners[match.dest_end - 1] + 1])
            likeness = fuzz.ratio(wanted, squeezed(span.text))
            if best is None or likeness > best[1]:
                best = span, likeness
        return best

    @cached_property
    def _passages(self) -> list[tuple[str, list[int], list[Excerpt]]]:
        """The letters of each row and of each block of cells, the place of each letter's word, and the words."""
        blocks = [row.cells for row in self.rows if len(row.cells) > 1]
        for cell in self.cells():
            block = [cell]
            while len(block) < MAX_BLOCK_LINES and (under := self.below(block[-1])):
                block.append(under)
            blocks.append(block)
        passages = []
        for block in blocks:
            words = [Excerpt(word.text, (word,), cell.row) for cell in block for word in cell.words]
            owners = [at for at, word in enumerate(words) for _ in squeezed(word.text)]
            passages.append(("".join(squeezed(word.text) for word in words), owners, words))
        return passages

    def _neighbour(self, span: Excerpt, step: int) -> Excerpt | None:
        box = span.box
        for index in range(span.row.index + step, span.row.index + 4 * step, step):
            if not 0 <= index < len(self.rows) or self.rows[index].page != span.row.page:
                break
            cell = max(self.rows[index].cells, key=lambda each: each.box.within(box).width)
            if cell.box.within(box).width > 0:
                gap = max(cell.box.top - box.bottom, box.top - cell.box.bottom)
                return cell if gap < _NEAR_LINES * max(box.height, cell.box.height) else None
        return None


def squeezed(text: str) -> str:
    """Only the letters and digits, in lower case."""
    return "".join(filter(str.isalnum, text.casefold()))


def _cells_of(lines: Sequence[Line]) -> list[tuple[Word, ...]]:
    """A till's single space is as wide as the gap between a typeset page's columns."""

    def is_same_cell(cell: list[Line], line: Line) -> bool:
        last, first = cell[-1].words[-1], line.words[0]
        is_near = first.origin == "reader" and first.box.left - last.box.right < _WIDE_SPACE * line.size
        return is_near and not any(map(str.isdigit, last.text + first.text))

    return [tuple(word for line in cell for word in line.words) for cell in grouped(lines, is_same_cell)]
