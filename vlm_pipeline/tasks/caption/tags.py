"""Short, distinct tags from a list, or from the phrases of a description."""

import re
from collections.abc import Iterable, Iterator

from vlm_pipeline.tasks.caption.sentences import NON_ANSWER

MAX_TAGS, MAX_WORDS = 25, 4

_BREAK = re.compile(r"[,;:\n，、。；|()\[\]]|[.!?](?=\s|\Z)")
_BULLET = re.compile(r"^\s*(?:[-*•]|\d+[.)])(?:\s+|\Z)", re.MULTILINE)
_WORD = re.compile(r"\w(?:[\w'’&./-]*\w)?")
# A list has no use for these, and in a sentence they stand between its phrases.
FUNCTION_WORDS = frozenset(
    "a an the and or but of in on at to for from by with without near next beside behind under over above below "  # noqa: SIM905
    "into onto through across along around between while as up down out off is are was were be been being has have "
    "had it its it's he she they them his her their this that these those there here which who we i you can see seen "
    "some several many few other each also very not no etc front top side image picture photo photograph shows "
    "depicts features includes sits stands lies rests holds appears background foreground keywords tags objects".split()
)
_NO_TAGS = frozenset(("yes", "none", "nothing", "unknown", "n/a"))
_COUNTS = frozenset(("one", "two", "three", "four", "five", "six"))


def tags_in(text: str, is_cut: bool) -> list[str]:
    pieces = _BREAK.split(_BULLET.sub("", text).lower())
    pieces = ["" if NON_ANSWER.search(piece) or piece.strip() in _NO_TAGS else piece for piece in pieces]
    whole = pieces[:-1] if is_cut and len(pieces) > 1 else pieces
    return distinct(tag for piece in whole for tag in _phrases(_WORD.findall(piece)))


def tags_within_words(text: str, limit: int) -> str:
    tags = text.split(", ")
    while len(tags) > 1 and len(" ".join(tags).split()) > limit:
        tags.pop()
    return " ".join(", ".join(tags).split()[-limit:])


def distinct(tags: Iterable[str]) -> list[str]:
    found: dict[str, str] = {}
    for tag in tags:
        found.setdefault(tag.removesuffix("s").replace("-", " "), tag)
    return list(found.values())[:MAX_TAGS]


def _phrases(words: list[str]) -> Iterator[str]:
    words = words[1:] if words[:1] == ["and"] else words
    is_idiom = len(words) == 3 and words[1] in ("and", "of") and FUNCTION_WORDS.isdisjoint(words[::2])
    runs: list[list[str]] = [[]]
    for word in words:
        if word in FUNCTION_WORDS and not is_idiom:  # such as "black and white"
            runs.append([])
        elif word not in runs[-1] and (runs[-1] or word not in _COUNTS):
            runs[-1].append(word)
    for phrase in (" ".join(run[-MAX_WORDS:]) for run in runs):
        if any(map(str.isalpha, phrase)) and (len(phrase) > 1 or not phrase.isascii()):
            yield phrase
