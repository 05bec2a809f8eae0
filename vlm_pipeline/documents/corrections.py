"""Where the model misspells what a PDF's text layer has, the layer's characters win."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rapidfuzz.distance import Indel, Levenshtein
from rapidfuzz.fuzz import partial_ratio

from vlm_pipeline.documents.blocks import Block, Cell
from vlm_pipeline.documents.text_layer import LIST_MARKER, Word, joined, lines_of

MIN_LIKENESS = 0.5  # of a spelling to its correction
MIN_PRESENCE = 75  # percent of a line that is found in one place
UNREADABLE = "\ufffd"  # stands for a word that the layer has no true characters for


@dataclass
class _Written:
    text: str
    owner: Block | Cell
    space: str  # before it


def correct(block: Block, words: Sequence[Word], is_all_text: bool) -> None:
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


def words_not_in(table: Block, words: Sequence[Word]) -> list[Word]:
    """The lines of `words` that its cells mostly lack."""
    text = re.sub(r"\W", "", unicodedata.normalize("NFKC", "".join(cell.text for cell in table.cells)))
    lines = ((line, re.sub(r"\W", "", unicodedata.normalize("NFKC", line.text))) for line in lines_of(words))
    return [
        word for line, own in lines if len(own) > 5 and partial_ratio(own, text) < MIN_PRESENCE for word in line.words
    ]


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
                if (
                    UNREADABLE not in text
                    and _likeness([each.text], [text]) >= MIN_LIKENESS
                    and (each.text not in known or len(mine) == 1)
                ):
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
