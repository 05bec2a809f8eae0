"""Pages and blocks as plain data, which is what is stored, and what the JSON and Python results hold."""

import re
import unicodedata
from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Literal, NotRequired

from typing_extensions import TypedDict

from vlm_pipeline.images.boxes import Box

if TYPE_CHECKING:
    from vlm_pipeline.tasks.read.blocks import Block, Cell
    from vlm_pipeline.text_layer.layer import TextLayer, Word

Kind = Literal[
    "title",
    "heading",
    "text",
    "list_item",
    "table",
    "formula",
    "code",
    "picture",
    "caption",
    "footnote",
    "page_header",
    "page_footer",
    "line_numbers",
]
Method = Literal["text-layer", "reader", "model", "blank", "none"]
AMOUNT = re.compile(r"\d[.,]\d\d\b")  # A first row that has one, as on a receipt, is no header.


class WordRecord(TypedDict):
    """A doubtful or struck-out word. `start` counts characters in the text of its block or cell."""

    text: str
    start: int
    box: list[float]
    confidence: float


class TextRecord(TypedDict):
    """Some text. Its struck-out words are not part of it: each stood just before its `start`."""

    text: str
    doubtful: list[WordRecord]
    struck: NotRequired[list[WordRecord]]


class CellRecord(TextRecord):
    """A table's cell, which spans `rows` and `columns` from its own place on."""

    row: int
    column: int
    rows: int
    columns: int
    is_header: bool


class BlockRecord(TextRecord):
    """A paragraph, heading, table or the like. Its confidence is None if nothing checked its words."""

    kind: Kind
    page: int
    box: list[float]
    confidence: float | None
    level: NotRequired[int]
    marker: NotRequired[str]
    language: NotRequired[str]
    cells: NotRequired[list[CellRecord]]


class PageSummary(TypedDict):
    """A page that was read. `problems` says what it lacks."""

    page: int
    width: float
    height: float
    unit: Literal["pt", "px"]
    method: Method
    problems: list[str]
    notes: list[str]


class PageRecord(PageSummary):
    """A page that was read, with its blocks."""

    blocks: list[BlockRecord]


def block_record(block: "Block", layer: "TextLayer", page: int) -> BlockRecord:
    """A block, with its boxes in the units of its file."""
    cells = [_cell_record(cell, layer) for cell in block.cells]
    words = block.all_words
    confidence = fmean([word.confidence for word in words], [len(word.text) for word in words]) if words else 1.0
    text = _table_text(cells) if cells else _text_record(block.words, layer)
    record: BlockRecord = {
        "kind": block.kind,
        "text": text["text"],
        "page": page,
        "box": layer.to_page(block.box),
        "confidence": round(confidence, 3) if block.is_checked else None,
        "doubtful": text["doubtful"],
    }
    if "struck" in text:
        record["struck"] = text["struck"]
    if block.kind in ("heading", "list_item"):
        record["level"] = block.level
    if block.marker and block.kind == "code":
        record["language"] = block.marker
    elif block.marker:
        record["marker"] = block.marker
    if cells:
        record["cells"] = cells
    return record


def _cell_record(cell: "Cell", layer: "TextLayer") -> CellRecord:
    return {
        **_text_record(cell.words, layer),
        "row": cell.row,
        "column": cell.column,
        "rows": cell.rows,
        "columns": cell.columns,
        "is_header": cell.is_header,
    }


def _text_record(words: Sequence["Word"], layer: "TextLayer") -> TextRecord:
    record: TextRecord = {"text": "", "doubtful": []}
    for word in words:
        text = word.text.replace("\xad", "-")
        if text == "\ufffd" and record["text"].endswith(text):  # Unreadable places that follow each other are one word.
            for last in record["doubtful"][-1:]:
                last["box"] = list(Box.around([Box(*last["box"]), Box(*layer.to_page(word.box))]))
            continue
        if record["text"] and not word.is_struck and not (_is_wide(record["text"][-1]) and _is_wide(text[0])):
            record["text"] += " "
        if word.is_struck or word.is_doubtful:
            place, confidence = layer.to_page(word.box), round(word.confidence, 3)
            marked = record.setdefault("struck", []) if word.is_struck else record["doubtful"]
            marked.append({"text": text, "start": len(record["text"]), "box": place, "confidence": confidence})
        if not word.is_struck:
            record["text"] += text
    return record


def _is_wide(letter: str) -> bool:
    """Chinese and Japanese are written without spaces. Korean is as wide, but has them."""
    return unicodedata.east_asian_width(letter) in "WF" and not "\uac00" <= letter <= "\ud7a3"


def _table_text(cells: Sequence[CellRecord]) -> TextRecord:
    record: TextRecord = {"text": "", "doubtful": []}
    for before, cell in zip([None, *cells], cells, strict=False):
        if before:
            record["text"] += "\n" * (cell["row"] - before["row"]) or "\t"
        record["doubtful"] += [{**word, "start": word["start"] + len(record["text"])} for word in cell["doubtful"]]
        record["text"] += cell["text"]
    return record
