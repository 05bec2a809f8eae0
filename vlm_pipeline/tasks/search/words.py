"""Full-text matching of captions and of printed words, in scripts with and without spaces."""

import math
import re
import sqlite3
import unicodedata
from collections import Counter
from itertools import pairwise
from typing import Literal

from vlm_pipeline.tasks.caption.tags import FUNCTION_WORDS

Table = Literal["words", "print"]

COMMON_WORD_ROWS = 20_000  # A word in more rows than this tells too little to be worth listing them.
EXCERPT_TOKENS = 16

# SQLite splits text only at spaces and punctuation. So stored text gets this invisible separator around each character
# of a script that does not space its words, and between letters and digits, as in RM26.75. Queries are split alike.
_SEPARATOR = "\u2063"
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uff66-\uff9f"
_BREAK = re.compile(rf"(?<=[{_UNSPACED}])(?=\w)|(?<=\w)(?=[{_UNSPACED}])|(?<=[^\W\d])(?=\d)|(?<=\d)(?=[^\W\d])")
_LETTER = rf"(?:(?![{_UNSPACED}])[\w\u0300-\u036f\u0900-\u0dff])"  # Python's \w lacks accents and Indic vowel signs.
_TERM = re.compile(rf"([{_UNSPACED}]+)|{_LETTER}+(?:[.,'/:-]{_LETTER}+)*")


def as_stored(text: str) -> str:
    """Text as the index keeps it."""
    return _BREAK.sub(_SEPARATOR, text.encode(errors="replace").decode())


def as_shown(stored: str) -> str:
    """Undo `as_stored`."""
    return stored.replace(_SEPARATOR, "")


def phrases_of(query: str) -> list[str]:
    """The query's terms, in FTS5's syntax. Text without spaces is looked for as overlapping pairs of characters."""
    terms: list[str] = []
    for found in _TERM.finditer(query.lower()):
        pairs = ["".join(pair) for pair in pairwise(found[1] or "")]
        terms += pairs or [found[0]]
    wanted = [term for term in dict.fromkeys(terms) if term not in FUNCTION_WORDS]
    spellings = (dict.fromkeys((term, unicodedata.normalize("NFKC", term).replace('"', ""))) for term in wanted)
    return [" OR ".join(f'"{as_stored(each)}"' for each in spelt) for spelt in spellings]


def shares(sql: sqlite3.Connection, table: Table, phrases: list[str], rows: int) -> dict[int, float]:
    """For each row that holds any of the phrases, the share of them that it holds. Rare ones weigh more."""
    weights, total = Counter[int](), 0.0
    for phrase in phrases:
        query = f"SELECT rowid FROM {table} WHERE {table} MATCH ? LIMIT {COMMON_WORD_ROWS}"
        found = sql.execute(query, (phrase,)).fetchall()
        if len(found) < COMMON_WORD_ROWS:
            weight = math.log(1 + rows / (len(found) + 1))
            weights.update({row: weight for (row,) in found})
            total += weight
    return {row: weight / total for row, weight in weights.items()}


def excerpt(sql: sqlite3.Connection, table: Table, phrases: list[str], row: int) -> str:
    """The few words of a row that hold most of the phrases, on one line. The row must hold at least one."""
    query = (
        f"SELECT snippet({table}, -1, '', '', '…', {EXCERPT_TOKENS}) FROM {table} WHERE {table} MATCH ? AND rowid = ?"
    )
    (text,) = sql.execute(query, (" OR ".join(phrases), row)).fetchone()
    return " ".join(as_shown(text).split())
