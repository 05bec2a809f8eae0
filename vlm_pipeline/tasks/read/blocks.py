"""What a page is made of."""

from dataclasses import dataclass, field

from vlm_pipeline.images.boxes import Box
from vlm_pipeline.tasks.read.records import Kind
from vlm_pipeline.text_layer.layer import Word

FURNITURE = ("page_header", "page_footer")
UNREADABLE = "\ufffd"  # The text of a word that stands for print which nobody could read.


@dataclass
class Cell:
    """A table's cell, which spans `rows` and `columns` from its own place on."""

    words: list[Word]
    row: int
    column: int
    rows: int = 1
    columns: int = 1
    is_header: bool = False


@dataclass(eq=False)
class Block:
    """A paragraph, heading, table or the like. Code and a formula's LaTeX are one word, with their own spaces."""

    kind: Kind
    box: Box
    words: list[Word] = field(default_factory=list)
    level: int = 1  # Of a heading, or a list item's depth.
    marker: str = ""  # A list item's number or letter, or the language of code.
    cells: list[Cell] = field(default_factory=list)
    is_maths: bool = False  # It is a formula's characters, which only the model can make LaTeX of.
    is_checked: bool = True  # Its words come from the text layer, or were compared with it.

    @property
    def all_words(self) -> list[Word]:
        return [*self.words, *(word for cell in self.cells for word in cell.words)]

    @property
    def text(self) -> str:
        return " ".join(word.text for word in self.all_words)

    @property
    def is_empty(self) -> bool:
        return self.kind != "picture" and not self.all_words


def written_words(text: str, box: Box) -> list[Word]:
    """The words of what a model wrote about a place."""
    return [Word(each, box, origin="model") for each in text.split()]
