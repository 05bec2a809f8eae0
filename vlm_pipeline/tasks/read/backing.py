"""Compares what the model wrote with the text layer, so that each word is backed by it or is doubtful."""

import re
import unicodedata
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace

from rapidfuzz.distance import Indel

from vlm_pipeline.tasks.read.blocks import Block
from vlm_pipeline.text_layer.layer import Word

MIN_LIKENESS = 0.7  # Of a word to the printed one that it is taken to misspell.
UNBACKED = 0.0
# The commands whose letters are not printed.
_COMMAND = re.compile(
    r"\\(?:begin|end) ?\{[^}]*\}(?: ?\{[lcr ]+\})?|\\(?!(?:sin|cos|tan|log|ln|exp|lim|det|min|max)\b)[a-zA-Z]+"
)


def back(blocks: Sequence[Block], printed: Sequence[Word]) -> list[Word]:
    """Put each printed word in the place of the model's spelling of it, and return those that the model left out."""
    unused: dict[str, deque[Word]] = defaultdict(deque)
    for word in printed:
        unused[_bare(word.text)].append(word)
    unbacked = []
    for block in blocks:
        if block.kind in ("code", "formula"):
            _back_as_a_whole(block, unused)
            continue
        for words in (block.words, *(cell.words for cell in block.cells)):
            for at, word in enumerate(words):
                same = unused[_bare(word.text)]
                words[at] = same.popleft() if same else replace(word, confidence=UNBACKED)
                unbacked += [(words, at)] * (words[at].origin == "model")
    left = [word for same in unused.values() for word in same]
    for words, at in unbacked:
        scores = [Indel.normalized_similarity(words[at].text, word.text) for word in left]
        if scores and max(scores) >= MIN_LIKENESS:
            words[at] = left.pop(scores.index(max(scores)))
    return [word for word in left if any(map(str.isalnum, word.text))]


def formula_confidence(latex: str, printed: Sequence[Word]) -> float:
    """The share of Latin letters and digits that LaTeX and the print have in common.

    It is halved if a digit differs, or any letter of a PDF's own text.
    """
    written, shown = _letters(_COMMAND.sub("", latex)), _letters("".join(word.text for word in printed))
    share = 2 * (written & shown).total() / max(written.total() + shown.total(), 1)
    is_exact = all(word.origin == "pdf" for word in printed)
    differences = (written - shown) + (shown - written)
    return share / 2 if any(is_exact or each.isdigit() for each in differences) else share


def _letters(text: str) -> Counter[str]:
    return Counter(re.findall("[a-z0-9]", unicodedata.normalize("NFKC", text).lower()))


def _back_as_a_whole(block: Block, unused: dict[str, deque[Word]]) -> None:
    parts = block.text.split()
    found = [unused[key].popleft() for key in map(_bare, parts) if unused[key]]
    block.words = [replace(word, confidence=len(found) / len(parts)) for word in block.words]


def _bare(text: str) -> str:
    return unicodedata.normalize("NFKC", text).translate(str.maketrans("‘’“”−–", "''\"\"--"))
