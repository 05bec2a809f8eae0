"""Divides a model's plain English sentences into claims, and ends each where the model became unsure."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, groupby, pairwise

from vlm_pipeline.answers import Answer
from vlm_pipeline.tasks.caption.sentences import listed
from vlm_pipeline.tasks.caption.tags import FUNCTION_WORDS

SURE = 0.3  # the probability from which a token is believed

_DETERMINER = r"(?:an?|the|some|several|many|two|three|four|five)\b"
_PREPOSITION = (
    r"(?:with|in|on|at|near|next to|by|from|behind|under|over|above|below|beside|inside|outside|around|against|along"
    r"|across|onto|into)\b"
)
# A sentence may end before any of these.
_BREAK = re.compile(rf"[,;:]? (?=(?:and|but|while|which|that|such as|called|{_PREPOSITION})\b)|[,;:] ")
_ADJECTIVES = re.compile(rf"\ban? [\w-]+(?:(?:,? and|,) (?!{_DETERMINER})[\w-]+)+ ")  # as in "a black and white cat"
_DANGLING = re.compile(rf"\b(?:is|are|has|have|and|which|that|{_DETERMINER}|{_PREPOSITION}|to|of|\w{{3,}}(?:ed|ing))$")
# It is a verb in "a dog sitting on a mat", but not in "a tall building on a hill".
_PARTICIPLE = re.compile(
    r"(?<=\w\w\w) (?!building|painting|drawing|ceiling|railing|awning|clothing|lighting|writing)"
    r"(?:\w{3,}(?:ing|ed)|lying|visible)(?: up| down)?$"
)
# It parts "a lamp, books and a map", but not "a large, black and white cat".
_NEXT_THING = re.compile(rf"(?:,? and|,) (?={_DETERMINER}|\w+s\b)|(?<=s)(?:,? and|,) ")
_LIST_START = re.compile(r",? (?:there )?(?:(?:is|are) )?(?:also )?")
# These tell of the picture or of print, deny or guess.
_NO_CLAIM = re.compile(
    r"\"|\b(?:image|picture|photo|objects?|items?|says?|reads?|letters?|words?|no|not|or|possibly|likely|appears?)\b"
)
_IN_BACKGROUND = " in the background"
_GRAMMAR = frozenset(("a", "an", "the", "some", "several", "is", "are", "and"))  # These claim nothing.
_COLOURS = frozenset(("black", "white", "grey", "gray", "red", "yellow", "green", "blue", "purple", "pink", "brown"))
_TWO_COLOURS = re.compile(r"\b(?:{0}) and (?:{0})\b".format("|".join(_COLOURS)))  # Half of that would be wrong.
_PEOPLE = re.compile(r"\b(?:people|m[ae]n|wom[ae]n|boy|girl|child|children)s?\b")


@dataclass(frozen=True)
class Draft:
    """Some text, with the probability of the token that each character is from."""

    text: str
    chances: tuple[float, ...]
    is_cut: bool = False

    @classmethod
    def of(cls, answer: Answer) -> "Draft":
        """Take what the model wrote, without the start that it was given."""
        written, chances = b"", list[float]()
        for token in answer.logprobs:
            written += bytes(token.utf8)
            chances += [math.exp(token.logprob)] * (len(written.decode(errors="ignore")) - len(chances))
        return cls(written.decode(errors="ignore"), tuple(chances), answer.finish_reason != "stop")

    def part(self, start: int, end: int) -> "Draft":
        return Draft(self.text[start:end], self.chances[start:end], self.is_cut and end >= len(self.text))

    def breaks(self) -> list[int]:
        """Return the places at which a phrase ends and another follows."""
        adjectives = [found.span() for each in (_ADJECTIVES, _TWO_COLOURS) for found in each.finditer(self.text)]
        ends = (found.start() for found in _BREAK.finditer(self.text))
        return [end for end in ends if not any(start < end < stop for start, stop in adjectives)]

    def sure_start(self, trusted: int) -> str:
        """Return the phrases before the first doubt. Only the words after `trusted` characters can raise one."""
        words = re.finditer(r"[\w'-]+", self.text)
        doubts = [
            word.start()
            for word in words
            if word.start() >= trusted and word[0] not in _GRAMMAR and min(self.chances[slice(*word.span())]) < SURE
        ]
        doubts += [found.start() for found in _NO_CLAIM.finditer(self.text)]
        doubt = min(doubts, default=len(self.text))
        if not (doubts or self.is_cut):
            return self.text
        starts = (self.text[:end] for end in reversed(self.breaks()) if end <= doubt)
        return next((start for start in starts if not _DANGLING.search(start)), "")


@dataclass(frozen=True)
class Thing:
    name: str  # such as "a small lamp"
    phrase: str  # the name, and whatever more the model is sure of, such as "a small lamp on the desk"
    is_in_background: bool

    @property
    def noun(self) -> str:
        return self.name.split()[-1]

    @property
    def is_placed(self) -> bool:
        return not self.phrase.endswith(self.name)

    @property
    def is_plural(self) -> bool:
        return not re.match(r"an? ", self.name) and _is_plural(self.name.partition(" of ")[0])


def subjects_in(text: str) -> list[list[str]]:
    """For each run of words that may name a thing, return its phrases. The model knows which of them are names."""
    tokens = re.findall(r'"[^"]*"|[a-z][a-z-]*|\S', text.lower())
    runs = [list(run) for has_meaning, run in groupby(tokens, _has_meaning) if has_meaning]
    subjects = (
        [
            " ".join(run[start:end])
            for start, end in combinations(range(len(run) + 1), 2)
            if run[end - 1] not in _COLOURS
        ]
        for run in runs
    )
    return list(filter(None, subjects))


def statement_in(draft: Draft) -> tuple[str, str]:
    """Take what follows "The". Return its subject, and its sure part as a sentence, which may be empty."""
    # A word such as "wearing" or "on" only chooses what is told, so it is unlikely without being doubtful.
    start = re.match(rf" (.+?) (?:is|are|has|have) (?:(?:\w+ing|made|of|{_PREPOSITION}) )?", draft.text)
    if not start:
        return draft.text, ""
    kept = draft.part(0, len(draft.text.rstrip("."))).sure_start(start.end())
    if len(kept) <= start.end():
        return start[1], ""
    is_open_list = ", " in kept and " and " not in kept and f"{kept}." != draft.text
    return start[1], f"The{listed(kept.split(', ')) if is_open_list else kept}."


def things_in(draft: Draft) -> Iterator[Thing]:
    """Yield the things of a list, which may begin with "there is"."""
    draft = draft.part(0, draft.text.find('"') + 1 or len(draft.text))  # A quotation's commas part no things.
    start = _LIST_START.match(draft.text)
    joints = [(0, start.end() if start else 0), *(found.span() for found in _NEXT_THING.finditer(draft.text))]
    for (_, begin), (end, _) in pairwise([*joints, (len(draft.text.rstrip(".")), 0)]):
        item = draft.part(begin, end)
        first_break = next(iter(item.breaks()), None)
        head = item.text[:first_break]
        name = _PARTICIPLE.sub("", head)
        phrase = item.sure_start(len(name))
        # What follows a comma or "and" is another thing, which nothing would check.
        phrase = phrase if re.match(" (?!and )", phrase[len(head) :]) and not _ends_in_colour(phrase) else name
        name, phrase = (re.sub(r"^a sky\b", "the sky", each) for each in (name, phrase))
        if name.strip() and (first_break or not item.is_cut) and not (_NO_CLAIM.search(name) or _ends_in_colour(name)):
            name = re.sub(r"^(?:some|several|many|a few) ", "", name)
            yield Thing(name, phrase.removesuffix(_IN_BACKGROUND), phrase.endswith(_IN_BACKGROUND))


def is_in(claim: str, said: str) -> bool:
    """Whether a text has all the words of a claim that carry meaning, in the singular or the plural."""
    return _meaning(claim) <= _meaning(said)


def is_named(noun: str, said: str) -> bool:
    """Whether a text names such a thing. "Dog food" names no dog, while "a dog sleeps" does."""
    tokens = re.findall(r"[\w-]+|\S", said.lower())
    nouns = [
        word
        for word, following in pairwise([*tokens, "."])
        if not _has_meaning(following) or following.endswith(("s", "ing", "ed")) or _is_plural(word)
    ]
    return is_in(noun, " ".join(nouns))


def _ends_in_colour(phrase: str) -> bool:
    return phrase.rpartition(" ")[2] in _COLOURS


def _is_plural(noun: str) -> bool:
    return bool(re.search(r"(?:[^s]s|people|men|children)$", noun))


def _has_meaning(word: str) -> bool:
    return word[0].isalpha() and word not in FUNCTION_WORDS


def _meaning(text: str) -> set[str]:
    words = re.findall(r"\w+", _PEOPLE.sub("person", text.lower()))
    return {word.rstrip("es") for word in words if word not in FUNCTION_WORDS}
