"""The things that documents state, and the labels that they print beside them. The data is in terms.toml."""

import re
import tomllib
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any, NamedTuple

from rapidfuzz import process
from rapidfuzz.distance import Levenshtein

LABEL, LOOSE_LABEL = 3.0, 2.0  # what each is worth as evidence
_DIGITS_AS_LETTERS = str.maketrans("015", "ols")


@dataclass(frozen=True)
class Term:
    """terms.toml explains each field."""

    name: str
    kind: str
    names: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    more_labels: tuple[str, ...] = ()  # that `{name}` leaves out
    loose: tuple[str, ...] = ()
    stand_ins: Mapping[str, float] = field(default_factory=dict, hash=False)
    unlabelled: bool = False
    is_share: bool = False
    pattern: str = ""
    asked_as: str = ""

    def __hash__(self) -> int:
        return hash(self.name)


class Labelling(NamedTuple):
    term: str
    worth: float


@cache
def _data() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("terms.toml").read_text("utf-8"))


def _phrases(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, re.split(r"[|\n]", text))))


@cache
def known_terms() -> dict[str, Term]:
    lists = ("names", "labels", "more_labels", "loose")
    return {
        name: Term(name, **(entry | {key: _phrases(entry[key]) for key in lists if key in entry}))
        for name, entry in _data()["terms"].items()
    }


def known_checks() -> list[str]:
    return list(_data()["checks"])


def term_named(words: str) -> Term | None:
    """The term that a field of this name asks for."""
    words = fold(words)
    terms = [term for term in known_terms().values() if term.kind != "word"]
    for term in terms:
        bare = words.removesuffix(" name") if term.kind == "name" else words
        if bare == term.name.replace("_", " ") or bare in term.names:
            return term
    for term in terms:
        # A loose label of a word or two, such as "data" or "office", is too often meant otherwise.
        labels = term.labels + (term.loose if term.kind == "amount" else ())
        if labels and term.kind != "name" and _pattern(labels).fullmatch(words):
            return term
    stem = re.sub(r" (?:amount|value|sum)$", "", words)
    named = term_named(stem) if stem != words else None
    return named if named and named.kind == "amount" else None


def column_named(words: str) -> str | None:
    """Which of an item's columns a field of this name is."""
    return next((column for column, names in _data()["columns"].items() if fold(words) in _phrases(names)), None)


def is_column_heading(text: str) -> bool:
    """Whether a row names at least two columns of a table of items."""
    return len(set(_pattern(_phrases(_data()["column_headings"])).findall(fold(text)))) >= 2


def has_ending(words: str, group: str) -> bool:
    """Whether a field's name ends in one of the words that terms.toml lists for the group."""
    return bool(_pattern(_phrases(_data()["endings"][group])).fullmatch(fold(words).rpartition(" ")[2]))


def fold(text: str) -> str:
    """Only the words, in lower case and without accents."""
    plain = unicodedata.normalize("NFKD", text.casefold().replace("#", " no ").replace("ł", "l").replace("ı", "i"))
    return " ".join(re.findall(r"[^\W\d_]+", "".join(each for each in plain if not unicodedata.combining(each))))


def label_in(text: str, terms: Iterable[Term], at_end: bool = False) -> Labelling | None:
    """The term that a text names, anywhere or at its end. The longest label wins, and of equal ones the first."""
    words = _mended(text)
    return _longest_label(words, tuple(terms), at_end) if words else None


@lru_cache(maxsize=4096)
def _longest_label(words: str, terms: tuple[Term, ...], at_end: bool) -> Labelling | None:
    for worth in (LABEL, LOOSE_LABEL):
        longest, best = 0, None
        for term in terms:
            labels = term.labels + term.more_labels if worth == LABEL else term.loose
            for match in _pattern(labels).finditer(words) if labels else ():
                if len(match[0]) > longest and (not at_end or match.end() == len(words)):
                    longest, best = len(match[0]), Labelling(term.name, worth)
        if best:
            return best
    return None


def is_label(text: str, term: Term) -> bool:
    """Whether a text is one of a term's labels and nothing more."""
    return bool(term.labels and _pattern(term.labels).fullmatch(_mended(text)))


def after_label(text: str, term: Term) -> str | None:
    """What follows a term's label in a text, or None if it has none."""
    words = text.split()
    if not label_in(text, [term]):
        return None
    ends = (count for count in range(1, len(words) + 1) if label_in(" ".join(words[:count]), [term]))
    return " ".join(words[next(ends) :])


@lru_cache(maxsize=4096)
def _mended(text: str) -> str:
    """Folded, with each word that is one misread letter from a label's made that word."""
    text = re.sub(r"(?<=[A-Za-z])[015](?=[A-Za-z]{2})", lambda digit: digit[0].translate(_DIGITS_AS_LETTERS), text)
    words = fold(text).split()
    for at, word in enumerate(words):
        near = process.extractOne(word, _data()["mended"], scorer=Levenshtein.distance, score_cutoff=1)
        words[at] = near[0] if near and word not in _data()["not_mended"] else word
    return " ".join(words)


@lru_cache(maxsize=512)
def _pattern(labels: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z]){_alternatives(labels)}(?![a-z])")


def _alternatives(labels: tuple[str, ...]) -> str:
    return f"(?:{'|'.join(map(_expression, sorted(labels, key=len, reverse=True)))})"


def _expression(label: str) -> str:
    parts = []
    for word in label.split():
        if word == "...":
            parts.append("(?:(?: [a-z]+){0,2}?)")
        elif word.startswith("{"):
            parts.append(" ?" + _alternatives(known_terms()[word.strip("{}")].labels))
        else:
            # Chinese and Japanese labels are often spaced out to fill a column.
            letters = fold(word) if word.isascii() else " ?".join(fold(word))
            parts.append(" ?" + letters + ("[a-z]*" if word.endswith("*") else ""))
    return "".join(parts).removeprefix(" ?")
