"""Words on signs and labels. A model makes them up, so they come from the text reader or are left out."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from typing import TYPE_CHECKING

from vlm_pipeline.tasks.caption.sentences import listed, sentences_in, without_ending

if TYPE_CHECKING:
    from vlm_pipeline.text_layer.layer import Line, TextLayer

MIN_LIKENESS = 0.75  # from which a quotation is taken for a misreading of some print
MIN_CONFIDENCE = 0.9  # of each word in a line that is quoted unasked
MIN_SIGN_SIZE = 0.02  # of the longer side. Smaller print is incidental, and often misread.
MAX_SIGNS, MAX_SIGN_WORDS = 2, 12

# Most lead-ins are also ordinary prose, as in "sits and reads a book", "labeled jars" and "the number of apples".
# They count only before something that looks quoted.
_LOOKS_QUOTED = r"(?=:|,? [\"“'A-Z0-9])"
_SHOWS = r",? (?:with|has|have|shows|showing|displays|displaying|bearing)"
_LEAD_IN = (
    r"(?:,? (?:that|which|and it) (?:says?|reads?)"
    r"|,? (?:(?:and )?says|titled|entitled|saying(?! (?:good-?bye|hello|grace|something|a|their|his|her)\b))"
    rf"|(?<!\b[Aa])(?<!\bwith),? (?:and (?:say|reads?)|reads|labell?ed|named|called){_LOOKS_QUOTED}"
    rf"|{_SHOWS} (?:the|a) (?:word|letter|number|name|text|title)s?(?: that (?:says|reads)|(?: of)?{_LOOKS_QUOTED})"
    rf"|{_SHOWS} the (?:words?\b|(?:letter|number|name|text|title)s?(?=(?: \w+){{1,2}} (?:on|written|printed)\b))"
    r"(?! of [a-z])):?,?"
)
_PLACE = r" (?:(?:written|printed|painted|displayed) )?(?:on|in|at|across) (?:it\b|(?:the|its|his|her) \w+)"
# The marks in 12" and in rock 'n' roll open no quotation.
_QUOTED = r"(?<!\d)\"[^\"]+(?:\"|\Z)|“[^”]+(?:”|\Z)|(?<!\w)'(?!n')[^']+'(?!\w)"
_BARE = (
    r"(?!(?:on|in|and|written|printed)\b)[^\s\"“].*?"
    r"(?=,(?! [A-Z]{2})|\.?\Z| (?:on|in|is|are|sits|stands|hangs|next|written|printed)\b)"
)
_QUOTATION = re.compile(
    rf"(?:(?P<lead_in>{_LEAD_IN}) (?P<told>{_QUOTED}|{_BARE})|(?P<quoted>{_QUOTED}))(?:{_PLACE})?", re.DOTALL
)


def has_quotation(text: str) -> bool:
    return any(map(_QUOTATION.search, sentences_in(text)))


def with_true_quotations(text: str, layer: "TextLayer | None") -> str:
    """Spell each quotation as it is printed, and remove those that are not in the print."""
    signs = _signs_in((*layer.lines, *layer.stamps)) if layer else []
    sure = ["" if word.is_doubtful else word.text for sign in signs for line in sign for word in line.words]
    return " ".join(filter(None, (_corrected(sentence, sure) for sentence in sentences_in(text))))


def signs_sentence(layer: "TextLayer | None", said: str) -> str:
    """Quote the largest print that has not been quoted yet. Without any, the sentence is empty."""
    signs = sorted(_signs_in(layer.lines), key=lambda lines: -lines[0].size) if layer else []
    whole = (replace(lines[0], words=tuple(word for line in lines for word in line.words)) for lines in signs)
    large = (sign for sign in whole if layer and sign.size >= MIN_SIGN_SIZE * max(layer.width, layer.height))
    texts = dict.fromkeys(sign.text for sign in large if is_legible(sign) and len(sign.words) <= MAX_SIGN_WORDS)
    new = [quoted(text) for text in list(texts)[:MAX_SIGNS] if not _is_in(text, said)]
    return f"The visible text includes {listed(new)}." if new else ""


def is_printed(word: str, layer: "TextLayer | None") -> bool:
    words = (each for line in layer.lines for each in line.words) if layer else ()
    return any(_letters(each.text) == _letters(word) for each in words)


def is_legible(line: "Line") -> bool:
    """Whether it is surely read, and more than a number or a stray mark."""
    return min(word.confidence for word in line.words) >= MIN_CONFIDENCE and sum(map(str.isalpha, line.text)) >= 3


def quoted(text: str) -> str:
    return '"' + text.replace('"', "'").strip(" ,;:") + '"'


def _is_in(text: str, said: str) -> bool:
    """Whether most of a text stands in what was said."""
    wanted = _letters(text)
    return SequenceMatcher(None, wanted, _letters(said), autojunk=False).find_longest_match().size > 0.7 * len(wanted)


def _signs_in(lines: "Sequence[Line]") -> "list[list[Line]]":
    """Group stacked lines of like size. "NO" above "PARKING" is quoted with it, or neither is."""
    signs: list[list[Line]] = []
    for line in sorted(lines, key=lambda line: line.box.top):
        sign = next((sign for sign in signs if _runs_on(sign[-1], line)), None)
        if sign:
            sign.append(line)
        else:
            signs.append([line])
    return signs


def _runs_on(upper: "Line", lower: "Line") -> bool:
    is_stacked = lower.box.left < upper.box.right and upper.box.left < lower.box.right
    return is_stacked and lower.box.top - upper.box.bottom < upper.size and 0.6 < lower.size / upper.size < 1.7


def _corrected(sentence: str, printed: list[str]) -> str:
    at = 0
    while found := _QUOTATION.search(sentence, at):
        start, end = found.span("told" if found["told"] else "quoted")
        true = _as_printed(sentence[start:end], printed)
        before, after = sentence[: found.start()], sentence[found.end() :]
        if true:
            sentence, at = sentence[:start] + quoted(true) + sentence[end:], start + len(quoted(true))
        elif _is_aside(found, before, after):
            sentence, at = before.rstrip() + after, len(before.rstrip())
        else:
            return without_ending(before)
    return sentence if not at or sentence.endswith((".", "!", "?")) else f"{sentence}."


def _is_aside(found: re.Match[str], before: str, after: str) -> bool:
    """Whether the sentence stands without it, as in 'a sign that says "Exit"' and 'an "Exit" sign'."""
    if found["lead_in"]:
        is_main_verb = re.match(r",? (?:says|reads|has|have|shows|displays)\b", found["lead_in"])
        return not is_main_verb and not re.match(r",? (?:and |or )?[\"“']", after)
    return (
        bool(re.search(r"\b(?:[Aa]n?|[Tt]he) $", before) and re.match(" [a-z]", after)) and found[0] == found["quoted"]
    )


def _as_printed(quotation: str, printed: list[str]) -> str | None:
    wanted = _letters(quotation)
    matcher, best, likeness = SequenceMatcher(None, "", wanted, autojunk=False), None, MIN_LIKENESS
    for run in _runs(printed, len(quotation.split()) + 1):
        matcher.set_seq1(_letters(run))
        if wanted and matcher.quick_ratio() > likeness and matcher.ratio() > likeness:
            best, likeness = run, matcher.ratio()
    negated = best and re.search(rf"\b(?i:no|not|do not|don't|never) {re.escape(best)}", " ".join(printed))
    return negated[0] if negated else best


def _runs(words: list[str], longest: int) -> Iterator[str]:
    for start in range(len(words)):
        for end in range(start + 1, min(start + longest, len(words)) + 1):
            if not words[end - 1]:
                break
            yield " ".join(words[start:end])


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))
