"""Takes out the dots and underscores that only lead the eye along a line."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from vlm_pipeline.text_layer.layer import Line, Word

MAX_ELLIPSIS = 4  # Dots, which mark an omission and a sentence's end.
_LEADER = re.compile(r"[.·]{5,}|…{3,}|_{4,}")


def without_leaders(line: Line) -> Iterator[Line]:
    """The dots of a table of contents, and a form's blanks, part a line as a gap does."""
    words: list[Word | None] = []
    for is_dot, group in groupby(line.words, lambda word: word.text == "."):
        run = list(group)
        if is_dot and len(run) > MAX_ELLIPSIS:
            if words and words[-1] and re.search(r"\w\.$", words[-1].text):  # The first dot may touch its word.
                words[-1] = replace(words[-1], text=words[-1].text[:-1])
            words.append(None)
        else:
            words += [part for word in run for part in _cut_at_leader(word)]
    for is_leader, part in groupby(words, lambda word: word is None):
        if not is_leader:
            yield Line(tuple(word for word in part if word))


def _cut_at_leader(word: Word) -> list[Word | None]:
    leader = _LEADER.search(word.text)
    if leader is None:
        return [word]
    before, after = word.text[: leader.start()], word.text[leader.end() :]
    letter = min(0.5 * word.size, word.box.width / max(len(before + after), 1))
    start = replace(word, text=before, box=word.box._replace(right=word.box.left + letter * len(before)))
    end = replace(word, text=after, box=word.box._replace(left=word.box.right - letter * len(after)))
    return [*([start] if before else []), None, *(_cut_at_leader(end) if after else [])]
