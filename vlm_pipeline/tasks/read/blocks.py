"""What a page is made of."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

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
]
FURNITURE = ("page_header", "page_footer")


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    @classmethod
    def around(cls, boxes: Iterable["Box"]) -> "Box":
        lefts, tops, rights, bottoms = zip(*boxes, strict=True)
        return cls(min(lefts), min(tops), max(rights), max(bottoms))

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def slices(self) -> tuple[slice, slice]:
        left, top, right, bottom = (max(round(side), 0) for side in self)
        return slice(top, max(bottom, top + 1)), slice(left, max(right, left + 1))

    def grown(self, by: float) -> "Box":
        return Box(self.left - by, self.top - by, self.right + by, self.bottom + by)

    def holds(self, other: "Box") -> bool:
        """Its centre."""
        x, y = (other.left + other.right) / 2, (other.top + other.bottom) / 2
        return self.left <= x <= self.right and self.top <= y <= self.bottom

    def shares_columns(self, other: "Box") -> bool:
        return self.left < other.right and other.left < self.right

    def part(self, shares: "Box") -> "Box":
        """`shares` counts from 0 to 1 within this box."""
        starts, sizes = (self.left, self.top) * 2, (self.width, self.height) * 2
        return Box(*(start + share * size for start, share, size in zip(starts, shares, sizes, strict=True)))

    def turned(self, turns: int, height: float, width: float) -> "Box":
        """Where it is once its page, of this size, has been turned anticlockwise."""
        if not turns % 4:
            return self
        return Box(self.top, width - self.right, self.bottom, width - self.left).turned(turns - 1, width, height)


@dataclass
class Cell:
    text: str
    row: int
    column: int
    rows: int = 1
    columns: int = 1
    is_header: bool = False


@dataclass(eq=False)
class Block:
    kind: Kind
    box: Box
    text: str = ""  # a formula's is LaTeX, and a picture's is what is printed in it
    level: int = 1  # of a heading, or a list item's depth
    marker: str = ""  # a list item's number or letter, or the language of code
    cells: list[Cell] = field(default_factory=list)
    is_cut: bool = False  # the model looped in it, or ran out of tokens

    @property
    def is_empty(self) -> bool:
        return self.kind != "picture" and not (self.text or self.cells)

    @property
    def letters(self) -> int:
        return sum(map(str.isalnum, self.text + "".join(cell.text for cell in self.cells)))


def insert_in_order(blocks: list[Block], new: Block) -> None:
    """After the last block above it in its column, or else before the first that is in its column or lower down."""
    column = [at for at, each in enumerate(blocks) if each.box.shares_columns(new.box) and each.kind not in FURNITURE]
    above = [at for at in column if blocks[at].box.top <= new.box.top]
    below = [at for at in column if at not in above and blocks[at].box.width < 1.5 * new.box.width]
    if below and (not above or blocks[above[-1]].box.width > 1.5 * new.box.width):
        blocks.insert(below[0], new)
    elif above:
        blocks.insert(above[-1] + 1, new)
    else:
        lower = (
            at for at, each in enumerate(blocks) if each.box.bottom > new.box.top and each.box.right > new.box.left
        )
        blocks.insert(next(lower, len(blocks)), new)
