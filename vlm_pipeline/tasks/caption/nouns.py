"""The everyday things of `nouns.txt`, and where a model's answer names or nearly names one."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from pathlib import Path

from vlm_pipeline.answers import Answer
from vlm_pipeline.tasks.caption.tags import FUNCTION_WORDS

_ARTICLE = re.compile(r"^(?:an?|the) ")
_PLURALS = {"person": "people", "man": "men", "woman": "women", "child": "children", "goose": "geese", "mouse": "mice"}
_PLURALS |= {"knife": "knives", "shelf": "shelves", "tomato": "tomatoes", "potato": "potatoes"}
_PLURALS |= {"scarf": "scarves", "calf": "calves", "bookshelf": "bookshelves"}


@dataclass(frozen=True)
class Noun:
    name: str  # such as "a bus", "grass" or "scissors"
    kind: str  # its section of the file
    line: int  # shared with the things that look like it


@dataclass(frozen=True)
class Mention:
    """A thing, as one or as several."""

    noun: Noun
    is_several: bool = False

    @property
    def words(self) -> str:
        bare = _ARTICLE.sub("", self.noun.name)
        return _plural(bare) if self.is_several else bare

    @property
    def phrase(self) -> str:
        return self.words if self.is_several else self.noun.name

    @property
    def verb(self) -> str:
        return verb_for(self.words) if not _is_countable(self.noun.name) else "are" if self.is_several else "is"

    def in_colour(self, colour: str) -> str:
        if self.is_several or not _is_countable(self.noun.name):
            return f"{colour} {self.words}"
        return f"{'an' if colour[0] in 'aeiou' else 'a'} {colour} {self.words}"


def verb_for(words: str) -> str:
    return "are" if re.search(r"(?:[^su]s|people|men|children|geese|mice|cattle|sheep)$", words) else "is"


def mentions_in(text: str) -> Iterator[tuple[re.Match[str], Mention]]:
    """Yield each thing that a text names outside quotation marks. "Dog food" names no dog, while "a dog sits" does."""
    unquoted = re.sub(r'"[^"]*"?', lambda found: "." * len(found[0]), text)
    verb_at = None
    for found in _pattern().finditer(unquoted):
        mention = _spellings()[found[0].lower()]
        following = re.match(r" ([a-z]+)", unquoted[found.end() :])
        if found.start() == verb_at:
            continue
        if following and verb_for(found[0]) == "is":
            if mention.noun.kind in ("people", "animals") and following[1].endswith("s"):  # as in "a man waves"
                verb_at = found.end() + 1
            elif _may_be_noun(following[1]) and mention.noun.kind != "scenery":  # A snowy hill does have snow.
                continue
        yield found, mention


def chances_in(answer: Answer) -> dict[Mention, float]:
    """Return the highest probability that an answer gave each thing: those that it named, and their runners-up."""
    text = "".join(each.token for each in answer.logprobs)
    ends = list(accumulate(len(each.token) for each in answer.logprobs))
    named = {found.start(): mention for found, mention in mentions_in(text)}
    chances: dict[Mention, float] = {}
    for token, end in zip(answer.logprobs, ends, strict=True):
        start = end - len(token.token)
        options = [(named.get(end - len(token.token.lstrip())), token.logprob)]
        before = re.search(r"[a-z]+$", text[:start].lower())
        # After another noun, a runner-up would only be the end of a compound, as in "teddy bear".
        if not before or before[0] in FUNCTION_WORDS:
            others = (each for each in token.top if each.token != token.token and each.token.startswith(" "))
            options += [(_spellings().get(each.token.strip().lower()), each.logprob) for each in others]
        for mention, logprob in options:
            if mention:
                chances[mention] = max(chances.get(mention, 0), math.exp(logprob))
    return chances


@cache
def _spellings() -> dict[str, Mention]:
    spellings: dict[str, Mention] = {}
    kind = ""
    for number, line in enumerate(Path(__file__).with_name("nouns.txt").read_text(encoding="utf-8").splitlines()):
        if line.startswith("["):
            kind = line.strip("[]")
        elif line and not line.startswith("#"):
            for name, *others in (thing.split(", ") for thing in line.split(" | ")):
                noun = Noun(name, kind, number)
                for word in (_ARTICLE.sub("", name).lower(), *others):
                    spellings.setdefault(_plural(word), Mention(noun, _is_countable(name)))
                    spellings[word] = Mention(noun)
    return spellings


@cache
def _pattern() -> re.Pattern[str]:
    return re.compile(rf"\b(?:{'|'.join(sorted(_spellings(), key=len, reverse=True))})\b", re.IGNORECASE | re.ASCII)


def _may_be_noun(word: str) -> bool:
    return word in _spellings() or not (word in FUNCTION_WORDS or word.endswith(("s", "ing", "ed")))


def _is_countable(name: str) -> bool:
    return name.startswith(("a ", "an "))


def _plural(words: str) -> str:
    before, space, last = words.rpartition(" ")
    if last in _PLURALS:
        return before + space + _PLURALS[last]
    if re.search(r"[^aeiou]y$", last):
        return f"{words[:-1]}ies"
    return f"{words}es" if last.endswith(("s", "x", "ch", "sh")) else f"{words}s"
