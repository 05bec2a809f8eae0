"""Finds the things that a model's plain English sentences name."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from vlm_pipeline.tasks.caption.sentences import with_article
from vlm_pipeline.tasks.caption.tags import FUNCTION_WORDS

MAX_WORDS = 3


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


COLOURS = _words("black white grey gray red orange yellow green blue purple pink brown beige tan gold silver")
PEOPLE = _words("person man woman boy girl child kid lady guy player baby individual")
_DETERMINERS = _words(
    "a an the some several many few multiple various different other another his her their its "
    "one two three four five six seven eight nine ten"
)
# "A pair of scissors" names scissors.
_AMOUNTS = re.compile(
    r"\b(?:pair|group|bunch|row|lot|variety|couple|number|pile|set|collection|herd|flock|piece)s? of\b"
)
_BREAKS = FUNCTION_WORDS | _words(
    "inside outside against among beneath underneath towards toward atop past beyond during like where when him both "
    "all so nearby together visible made full including either taken says reads upright"
)
# These name no thing, or a part of the picture.
_VAGUE = _words(
    "object thing item stuff left right center centre middle bottom corner edge end view scene area color colour "
    "type kind part place surface camera distance air day time text word letter cloth board side room hand head"
)
_MASSES = _words(
    "water snow sand grass food paper furniture luggage equipment fruit bread meat smoke trash cheese rice broccoli "
    "lettuce sauce coffee tea milk wine juice soup ice dirt mud hay wood soap toothpaste clothing fog traffic graffiti"
)
_SURROUNDINGS = _words("sky sea ocean ground floor sun")
_SCENERY = _words("wall road tree plant grass water snow sand cloud building mountain hill rock sidewalk")
_COLOURLESS = _words("mirror window glass room bedroom bathroom kitchen street city beach station field park")
_CATEGORIES = _words("vehicle animal fruit vegetable appliance device gadget utensil")
_SIZES = _words("large larger small smaller big bigger little tall long")
_NOUNS_LIKE_VERBS = _words("building ceiling painting railing clothing ring wing swing string awning bed shed sled")
_QUALIFIERS_LIKE_VERBS = _words("living dining parking potted stuffed cutting framed tiled sliced")
_IRREGULAR_PLURALS = {"people": "person", "men": "man", "women": "woman", "children": "child", "shelves": "shelf"}
_SYNONYMS = {"television": "tv", "sofa": "couch", "plane": "airplane", "ocean": "sea"}
_WORD_OR_MARK = re.compile(r"[a-z]+(?:-[a-z]+)*(?:['’]s)?|[^\sa-z]+")


@dataclass(frozen=True)
class Thing:
    """A noun with the words that qualify it, such as "fire extinguisher"."""

    words: tuple[str, ...]
    is_counted: bool  # It was given with "a" or a number, unlike "snow".
    is_background: bool
    span: tuple[int, int]  # of its words in the text, with any amount such as "pair of"

    @property
    def name(self) -> str:
        return " ".join(self.words)

    @property
    def stem(self) -> str:
        """What it shares with other mentions of the same kind of thing."""
        return stem_of(self.words[-1])

    @property
    def is_plural(self) -> bool:
        return _is_plural(self.words[-1])

    @property
    def is_category(self) -> bool:
        return self.stem in _CATEGORIES

    @property
    def is_scenery(self) -> bool:
        return self.stem in _SURROUNDINGS | _SCENERY

    @property
    def has_looks(self) -> bool:
        """Whether it makes sense to ask for its colour."""
        return self.stem not in _MASSES | _SURROUNDINGS | _COLOURLESS

    def __str__(self) -> str:
        if self.stem in _SURROUNDINGS:
            return f"the {self.name}"
        if self.is_plural or self.stem in _MASSES:
            return self.name
        return with_article(self.name)


def stem_of(word: str) -> str:
    """Return a form that a noun shares with its plural. All people share one."""
    if _is_plural(word):
        word = _IRREGULAR_PLURALS.get(word) or re.sub(
            r"(?:(?<=ss|sh|ch|us)e|(?<=x)e)?s$", "", re.sub("ies$", "y", word)
        )
    return "person" if word in PEOPLE else _SYNONYMS.get(word, word)


def things_in(text: str) -> list[Thing]:
    """Return the things in the order of their mention. A phrase that is not plainly a noun's is passed over."""
    amounts = {found.end() + 1: found.start() for found in _AMOUNTS.finditer(text.lower())}
    text = _AMOUNTS.sub(lambda found: "some".ljust(len(found[0])), text.lower())
    things = []
    for sentence in re.finditer(r"[^.!?\n]+", text):
        tokens = list(_WORD_OR_MARK.finditer(text, *sentence.span()))
        for before, run in _noun_phrases(tokens):
            words = tuple(word[0] for word in run if word[0] not in ("color", "colour"))
            if not words or len(words) > MAX_WORDS or stem_of(words[-1]) in _VAGUE:
                continue
            is_counted = before in ("a", "an", "the", "one", "another", "his", "her", "its")
            if words[-1] not in COLOURS and words[-1] not in _SIZES:
                span = amounts.get(run[0].start(), run[0].start()), run[-1].end()
                things.append(Thing(words, is_counted, "background" in sentence[0], span))
    return things


def _noun_phrases(tokens: list[re.Match[str]]) -> Iterator[tuple[str, list[re.Match[str]]]]:
    """Yield each run of words that may name a thing, after the word that stands before it."""
    words = ["", "", *(token[0] for token in tokens)]
    at = 2
    while at < len(words):
        before, start = words[at - 1], at
        is_predicate = before in ("is", "are") and words[at - 2] != "there"
        is_singular = before in ("a", "an", "one", "another")
        while at < len(words) and _continues(words[start:at], words[at], is_singular):
            at += 1
        is_after_noun = start > 2 and before.isalpha() and before not in _BREAKS | _DETERMINERS and not _is_verb(before)
        if at > start and not is_predicate and not is_after_noun:
            yield before, tokens[start - 2 : at - 2]
        at = max(at, start + 1)


def _continues(phrase: list[str], word: str, is_singular: bool) -> bool:
    if not word.replace("-", "").isalpha() or word in _DETERMINERS:
        return False
    if word in _BREAKS and word != "photo":
        return False
    if word in _QUALIFIERS_LIKE_VERBS:
        return not phrase or word in ("living", "dining")
    if not phrase:
        return not _is_verb(word)
    is_after_plural = _is_plural(phrase[-1]) and phrase[-1] not in ("christmas", "sports", "tennis")
    return not (_is_verb(word) or is_after_plural or (is_singular and _is_plural(word)))


def _is_verb(word: str) -> bool:
    return word.endswith(("ing", "ed")) and word not in _NOUNS_LIKE_VERBS and word not in COLOURS


def _is_plural(word: str) -> bool:
    return word in _IRREGULAR_PLURALS or (word.endswith("s") and not word.endswith(("ss", "us", "is")))
