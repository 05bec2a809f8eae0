"""Ends a model's plain English sentence where the model became unsure."""

import math
import re
from collections.abc import Callable

from vlm_pipeline.answers import Answer
from vlm_pipeline.tasks.caption.sentences import listed

SURE = 0.2  # the probability from which a word is believed

_DETERMINER = r"(?:an?|the|some|several|many|two|three|four|five|its|his|her|their)\b"
_PREPOSITION = (
    r"(?:with|in|on|at|near|next to|by|from|behind|under|over|above|below|beside|inside|outside|around|against|along"
    r"|across|onto|into|through|towards?|for|including)\b"
)
# A sentence may end before any of these.
_BREAK = re.compile(rf"[,;:]? (?=(?:and|but|while|which|that|is|are|such as|called|{_PREPOSITION})\b)|[,;:] ")
# Adjectives belong together, as in "a black and white cat", and a clause cannot end between its subject and verb.
_UNBROKEN = re.compile(
    rf'"[^"]*"|(?<=while ).+? (?:is|are) |\b{_DETERMINER} [\w-]+(?:(?:,? and|,) (?!and |{_DETERMINER})[\w-]+)+ (?=\w)',
    re.IGNORECASE,
)
_DANGLING = re.compile(
    rf"\b(?:is|are|has|have|and|which|that|there|{_DETERMINER}|{_PREPOSITION}|to|of"
    r"|made|covered|topped|filled|lined|surrounded|decorated|dressed|placed|looking|staring|leaning)$"
)
_FRONTED = re.compile(_PREPOSITION, re.IGNORECASE)  # "On a desk is a cup" has no shorter form
_GRAMMAR = re.compile(r"an?|the|some|several|is|are|in|on|of|with|it")  # These claim nothing.
_SIDE = re.compile(r"left|right")  # It guesses these, however likely they are.
_NAME = re.compile(r"(?<= )(?!TV|Christmas|T-)[A-Z0-9][\w'-]*")


def sure_part(sentence: str, answer: Answer, is_printed: Callable[[str], bool]) -> str:
    """Keep the phrases of a sentence before its first unlikely word, or a name or number that is not printed.

    `answer` is what the sentence was tidied from.
    """
    unquoted = re.split(r'(?: that| which)?(?: says| reads)?,? "', sentence)[0]  # The text reader checks the rest.
    guesses = [name.start() for name in _NAME.finditer(unquoted) if not is_printed(name[0])]
    breaks = [end for end in _breaks(sentence) if not _DANGLING.search(sentence[:end])]
    if not breaks or _FRONTED.match(sentence):
        return sentence
    # The subject is never doubted, since its probability is shared among all the ways to begin.
    doubt = min((at for at in (*_unlikely_words(unquoted, answer), *guesses) if at > breaks[0]), default=None)
    if doubt is None:
        return sentence
    if doubt in guesses and re.search(r"\ban? \w+ of $", sentence[:doubt]):  # as in "a can of Brand beans"
        breaks.append(doubt - len(" of "))
    kept = sentence[: max(end for end in breaks if end < doubt)]
    is_open_list = ", " in kept and " and " not in kept.rpartition(", ")[2] and ", and " in sentence[len(kept) :]
    return f"{listed(kept.split(', ')) if is_open_list else kept}."


def _breaks(sentence: str) -> list[int]:
    whole = [found.span() for found in _UNBROKEN.finditer(sentence)]
    ends = (found.start() for found in _BREAK.finditer(sentence))
    return [end for end in ends if not any(start < end < stop for start, stop in whole)]


def _unlikely_words(sentence: str, answer: Answer) -> list[int]:
    """Return where each begins."""
    written = "".join(each.token for each in answer.logprobs)
    chances = [math.exp(each.logprob) for each in answer.logprobs for _ in each.token]
    offset = written.lower().find(sentence.lower().rstrip("."))
    words = re.finditer(r"[\w'-]+", sentence if offset >= 0 else "")
    claims = (word for word in words if not _GRAMMAR.fullmatch(word[0]))
    return [
        word.start()
        for word in claims
        if _SIDE.fullmatch(word[0]) or min(chances[offset + word.start() : offset + word.end()]) < SURE
    ]
