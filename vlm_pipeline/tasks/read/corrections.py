"""Where the model misspells what a PDF's text layer has, the layer's characters win."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from rapidfuzz.distance import Indel, Levenshtein
from rapidfuzz.fuzz import partial_ratio

from vlm_pipeline.tasks.read.blocks import Block, Box, Cell, insert_in_order
from vlm_pipeline.tasks.read.page import PageImage
from vlm_pipeline.tasks.read.prose_layout import blocks_of
from vlm_pipeline.tasks.read.text_layer import LIST_MARKER, TextLine, Word, joined, lines_of

MIN_LIKENESS = 0.5  # of a spelling to its correction
MIN_PRESENCE = 75  # percent of a line that is found in one place
UNREADABLE = "\ufffd"  # stands for a word that the layer has no true characters for


@dataclass
class _Written:
    text: str
    owner: Block | Cell
    space: str  # before it


def apply_layer(page: PageImage, blocks: list[Block], region: Box) -> list[tuple[Block, list[Word], list[str]]]:
    """Corrects the blocks, and adds those that they lack. Gives each table with its lines and numbers that it lacks."""
    words_in: dict[Block | None, list[Word]] = {None: []}
    for word in page.visible_in(region):
        words_in.setdefault(_owner(blocks, word), []).append(word)
    tables = []
    for block in blocks:
        words = words_in.get(block, [])
        if block.kind == "picture":
            block.text = joined(line.text for line in lines_of(word for word in words if word.is_trusted))
        elif words:
            _correct(block, words, page.is_all_layer(block.box))
        elif page.is_all_layer(block.box):  # its words belong to a neighbour
            block.text, block.cells = "", []
        if block.cells:
            tables.append((block, *_lacking(block, [word for word in words if word.is_trusted])))
    lines, missed = lines_of(page.visible), {word for word in words_in[None] if word.is_trusted}
    for table, skipped, _ in tables:
        after = blocks.index(table) + 1
        blocks[after:after] = blocks_of(lines_of(skipped), lines, page.ink.page) if skipped else []
    parts = (TextLine([word for word in line.words if word in missed]) for line in lines)
    for block in blocks_of([line for line in parts if line.words], lines, page.ink.page) if missed else ():
        insert_in_order(blocks, block)
    return tables


def _owner(blocks: Sequence[Block], word: Word) -> Block | None:
    """The smallest block that holds it, or else that nearly does."""
    for reach in (0, 0.6 * word.size):
        if holders := [block for block in blocks if block.box.grown(reach).holds(word.box)]:
            return min(holders, key=lambda block: block.box.width * block.box.height)
    return None


def _correct(block: Block, words: Sequence[Word], is_all_text: bool) -> None:
    """`words` lie in the block. If that `is_all_text`, what they lack is not on the page."""
    texts = (" ".join(word.text if word.is_trusted else UNREADABLE for word in line.words) for line in lines_of(words))
    layer = (" ".join(texts) if block.kind == "code" else joined(texts)).split()
    if block.kind == "list_item" and layer and LIST_MARKER.fullmatch(layer[0]):
        marker = layer.pop(0)
        block.marker = marker if len(marker) > 1 else ""
    if block.kind == "formula" or not layer:
        return
    owners: Sequence[Block | Cell] = block.cells or [block]
    written = [
        _Written(text, owner, space) for owner in owners for space, text in re.findall(r"(\s*)(\S+)", owner.text)
    ]
    if block.cells:
        _respell(written, layer)
    elif is_all_text or _likeness([each.text for each in written], layer) >= MIN_LIKENESS:
        written = list(_aligned(written, layer, block, is_all_text))
    for owner in owners:
        owner.text = "".join(
            (each.space or " ") + each.text for each in written if each.owner is owner and each.text
        ).removeprefix(" " if not written or not written[0].space else "")


def _lacking(table: Block, words: Sequence[Word]) -> tuple[list[Word], list[str]]:
    """The lines of `words` that its cells mostly lack, and the missing numbers of the other lines."""
    text = _bare("".join(cell.text for cell in table.cells))
    lines = ((line, _bare(line.text)) for line in lines_of(words))
    skipped = [
        word for line, own in lines if len(own) > 5 and partial_ratio(own, text) < MIN_PRESENCE for word in line.words
    ]
    numbers = (word.text for word in words if word not in skipped and re.search(r"\d", word.text))
    return skipped, [number for number in numbers if _bare(number) not in text]


def disagreement(blocks: Sequence[Block], words: Sequence[Word]) -> float:
    """The longer text over what both have, by the pairs of letters in their words. 1 if they agree, in any order."""

    def pairs(texts: Iterable[str]) -> Counter[tuple[str, str]]:
        return Counter(pair for text in texts for word in text.split() for pair in pairwise(f" {_bare(word)}"))

    written = pairs([*(block.text for block in blocks), *(cell.text for block in blocks for cell in block.cells)])
    layer = pairs(word.text for word in words)
    return (max(written.total(), layer.total()) + 1) / ((written & layer).total() + 1)


def _bare(text: str) -> str:
    return re.sub(r"\W", "", unicodedata.normalize("NFKC", text))


def _aligned(written: list[_Written], layer: list[str], block: Block, is_all_text: bool) -> Iterator[_Written]:
    for mine, theirs in _differences(written, layer):
        texts = [each.text for each in mine]
        is_spacing = "".join(texts) == "".join(theirs) and len(mine) != len(theirs)  # the layer's spaces are guesses
        if UNREADABLE in theirs or is_spacing or _is_script(texts, theirs) or not (theirs or is_all_text):
            yield from mine or (_Written(text, block, " ") for text in theirs if text != UNREADABLE)
        else:
            spaces = [each.space for each in mine] + [" "] * len(theirs)
            yield from (_Written(text, block, space) for text, space in zip(theirs, spaces, strict=False))


def _respell(written: list[_Written], layer: list[str]) -> None:
    """A table's cells may lie in another order in the file, so only words that it lacks altogether are changed."""
    known, used = set(layer), {each.text for each in written}
    for mine, theirs in _differences(written, layer):
        if len(mine) == len(theirs):
            for each, text in zip(mine, theirs, strict=True):
                is_alike, is_alone = _likeness([each.text], [text]) >= MIN_LIKENESS, len(mine) == 1
                if UNREADABLE not in text and is_alike + is_alone + (each.text not in known and text not in used) >= 2:
                    each.text = text
        elif mine and len({id(each.owner) for each in mine}) == 1 and UNREADABLE not in theirs:
            texts = [each.text for each in mine]
            if _likeness(texts, theirs) >= 0.8 and "".join(texts) != "".join(theirs) and not used.issuperset(theirs):
                for each in mine:
                    each.text = " ".join(theirs) if each is mine[0] else ""
    unused = list(known - {UNREADABLE} - {word for each in written for word in each.text.split()})
    for each in written if UNREADABLE not in known else ():
        close = [text for text in unused if each.text not in known and _likeness([each.text], [text]) > 0.6]
        if len(close) == 1 and len(close[0]) - 2 < len(each.text) < len(close[0]) + 2:
            each.text = unused.pop(unused.index(close[0]))


def _differences(written: list[_Written], layer: list[str]) -> Iterator[tuple[list[_Written], list[str]]]:
    """Both sides in corresponding runs: each equal word alone, and all that lies between two such."""
    mine_at = theirs_at = 0
    for match in Levenshtein.editops([each.text for each in written], layer).as_matching_blocks():
        yield written[mine_at : match.a], layer[theirs_at : match.b]
        yield from (([written[match.a + at]], [layer[match.b + at]]) for at in range(match.size))
        mine_at, theirs_at = match.a + match.size, match.b + match.size


def _likeness(first: Sequence[str], second: Sequence[str]) -> float:
    return float(Indel.normalized_similarity("".join(first), "".join(second)))


def _is_script(written: Sequence[str], layer: Sequence[str]) -> bool:
    """The layer has a raised or lowered digit as an ordinary one."""
    text = "".join(written)
    return bool(re.search("[⁰¹²³⁴-⁹₀-₉]", text)) and unicodedata.normalize("NFKC", text) == "".join(layer)
