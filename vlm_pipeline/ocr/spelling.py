"""Chooses among the characters that the recogniser hesitated over, by the words and numbers that they would make.

The recogniser knows little of any language, so it takes a worn e for an o. A word list only tips the balance between
readings that the recogniser found likely, and a word whose letters it changes counts as doubtful.
Scores are natural logarithms of odds.
"""

import heapq
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, cached_property, partial
from itertools import pairwise

from vlm_pipeline.ocr.recognition import FIRST_WIDE_CHARACTER, Recognition, Slot
from vlm_pipeline.ocr.word_lists import language_of, word_frequencies

BEAM, MIN_SCORE = 32, -7
MIN_ODDS = 0.01  # Of a choice, beside the likeliest.
SPACE_ODDS = 2.0  # The recogniser gives spaces too little.
MIN_NEW_SPACE = 0.1  # With less, a name or a compound would be cut into words that are listed.
LOOKALIKE_ODDS = 0.1  # Many fonts have one shape for these, so the least hesitation counts for this much.
_LOOKALIKES = {"O": "0", "0": "O", "l": "I1", "I": "l1", "1": "lI"}
SURE = 0.9  # Of each letter of a word that vouches for its other places on the page.
MIN_LISTED = 0.3  # The share of a page's longer words that the list of its language has.
CHANGED = 0.5  # The probability that a changed character is given.

# A long or common word is less likely to be in the list by chance.
WORD_GAIN, LETTER_GAIN, FREQUENCY_GAIN, PAGE_GAIN, AMOUNT_GAIN = -1.0, 0.8, 0.25, 2.5, 2.5
# For each word, for letters that touch digits, and for a capital within a word.
SPLIT_COST, MIX_COST, CASE_COST = 1.5, 2.0, 1.5

_TOKEN = re.compile(r"\d+(?:[.,]\d+)*|[^\W\d_\u2e80-\uffff]+")
_AMOUNT = re.compile(r"\d([.,])\d\d(?![\d.,])")
_NUMBERED = re.compile(r"[A-Z]+\d+")  # SK1 and O2 are more often meant than SKI and 02.
# Faded print loses its decimal points first. A line with only such a number is an amount, on a page that has many.
# A currency's sign may come before it and a tax code after, but no word, month or unit.
_BROKEN_AMOUNT = re.compile(r" ?(?:[^\d\s]{1,2} ?)?\d{1,4}([.,]? )\d\d(?: ?[A-Z]{1,2})? ?")
MIN_AMOUNTS = 4
_LITRES = re.compile(r"(?<=\d)l(?!\w|[.,]\d)")  # A bottle of 1.5l is no amount of 1.51.
MAX_POINT_STEPS = 3.1  # In steps from digit to digit. A wider gap parts two cells.


class Speller:
    """Knows the words of one page, and those of its language."""

    def __init__(self, lines: Sequence[Recognition]) -> None:
        self._on_page = Counter(word for line in lines for word in _sure_words(line))
        points = Counter(point for line in lines for point in _AMOUNT.findall(line.text))
        self._point = next((point for point, count in points.most_common() if count >= MIN_AMOUNTS), "")

    @cached_property
    def _listed(self) -> dict[str, float]:
        """How often each word of the page's language is used. It is empty for a language that has no list."""
        listed = word_frequencies(language_of(self._on_page.keys()))
        is_listed = [word in listed for word in self._on_page if len(word) > 3 and word.isalpha()]
        return listed if sum(is_listed) + 1 >= MIN_LISTED * len(is_listed) else {}

    def corrected(self, line: Recognition) -> Recognition:
        """The likeliest reading of a line."""
        slots: list[Slot] = []
        options = list(_options(line.slots))
        ends = [at + 1 for at, each in enumerate(options) if each.keys() == {" "}]
        for start, end in pairwise([0, *ends, len(options)]):
            slots += self._likeliest(line.slots[start:end], options[start:end])
        return self._with_point(Recognition(slots))

    def _with_point(self, line: Recognition) -> Recognition:
        broken = _BROKEN_AMOUNT.fullmatch(line.text)
        if not broken or not self._point:
            return line
        *point, space = line.characters[broken.start(1) : broken.end(1)]
        units = line.characters[broken.start(1) - 1]
        tenths, hundredths = line.characters[broken.end(1) :][:2]
        if tenths.place - units.place > MAX_POINT_STEPS * (hundredths.place - tenths.place):
            return line
        kept = (slot for slot in line.slots if slot not in point)
        return Recognition([_changed(slot, self._point) if slot is space else slot for slot in kept])

    def _likeliest(self, slots: Sequence[Slot], options: Sequence[dict[str, float]]) -> Sequence[Slot]:
        """A beam search through the slots between two certain spaces."""
        word = "".join(slot.text for slot in slots).strip(" .,:;()")
        if all(len(each) == 1 for each in options) or self._is_beyond_doubt(word, slots):
            return slots
        spelling = cache(partial(self._score, own=Counter(_sure_words(Recognition(slots)))))
        beam: list[tuple[float, tuple[str, ...]]] = [(0, ())]
        for choices in options:
            beam = [(score + more, (*path, text)) for score, path in beam for text, more in choices.items()]
            beam = [each for each in beam if each[0] > MIN_SCORE]
            if len(beam) > BEAM:  # The last word is not judged until it is whole.
                beam = heapq.nlargest(BEAM, beam, lambda each: each[0] + spelling("".join(each[1]).rpartition(" ")[0]))
        beam.sort(key=lambda each: -each[0] - spelling("".join(each[1])))
        path = next((path for _, path in beam if not self._spoils_code(slots, path)), None)
        return list(map(_changed, slots, path)) if path else slots

    def _spoils_code(self, slots: Sequence[Slot], path: Sequence[str]) -> bool:
        """B1, WTUE1A and 1h31 mix letters and digits on purpose, and no list can say which mix is meant.

        So a mix is never made or altered. Unsure characters may only turn one into words or numbers, as in INV0ICE.
        """
        old, new = "".join(slot.text for slot in slots), "".join(path)
        if _codes_in(new) - _codes_in(old):
            return True
        unmixed = _codes_in(old) - _codes_in(new)
        if not unmixed or len(_AMOUNT.findall(new)) > len(_AMOUNT.findall(old)):
            return False
        changes = [(slot, text) for slot, text in zip(slots, path, strict=True) if slot.text.strip() != text.strip()]
        if any(slot.probability >= SURE or not text for slot, text in changes):
            return True
        are_words = all(self._is_word(token) or token[0].isdigit() for token in _TOKEN.findall(new))
        return not are_words or any(map(_NUMBERED.fullmatch, unmixed))

    def _is_beyond_doubt(self, word: str, slots: Sequence[Slot]) -> bool:
        """Most words are, and searching them would only cost time."""
        is_plain = word.isdigit() or (word.lower() in self._listed and _has_plain_case(word))
        return is_plain and all(slot.probability >= SURE for slot in slots)

    def _is_word(self, token: str) -> bool:
        return len(token) > 2 and token.lower() in self._listed

    def _score(self, text: str, own: Counter[str]) -> float:
        """How much like words and numbers a text is. Its `own` words do not vouch for themselves."""
        score, end = 0.0, -1
        for token in _TOKEN.finditer(text):
            score -= MIX_COST if token.start() == end else SPLIT_COST
            end = token.end()
            score += self._word_score(token[0], self._on_page[token[0].lower()] > own[token[0].lower()])
        return score

    def _word_score(self, word: str, is_on_page: bool) -> float:
        if word[0].isdigit():
            return AMOUNT_GAIN * bool(_AMOUNT.search(word))
        if len(word) == 1:
            return 0
        gain = PAGE_GAIN * is_on_page
        if not _has_plain_case(word):
            return gain - CASE_COST
        frequency = self._listed.get(word.lower())
        if frequency:
            gain = max(gain, WORD_GAIN + LETTER_GAIN * len(word) + FREQUENCY_GAIN * math.log(frequency))
        return gain


def _codes_in(text: str) -> set[str]:
    """The runs that have both letters and digits. An amount makes none with its currency or its tax letter."""
    runs = re.findall(r"[^\W_\u2e80-\uffff]+", re.sub(rf"\d*{_AMOUNT.pattern}", " ", text))
    return {run for run in runs if not (run.isalpha() or run.isdigit())}


def _has_plain_case(word: str) -> bool:
    return word.isupper() or word.islower() or word.removeprefix("Mc").istitle()


def _changed(slot: Slot, text: str) -> Slot:
    if text == slot.text:
        return slot
    return Slot(text, {text: CHANGED}, slot.place, is_changed=bool((text + slot.text).strip()))


def _is_letter(text: str) -> bool:
    return text.isalpha() and text < FIRST_WIDE_CHARACTER


def _sure_words(line: Recognition) -> Iterator[str]:
    for token in _TOKEN.finditer(line.text):
        if all(slot.probability >= SURE for slot in line.characters[token.start() : token.end()]):
            yield token[0].lower()


def _options(slots: Sequence[Slot]) -> Iterator[dict[str, float]]:
    """What each slot may hold, with its score. No digit is added or dropped, and no two numbers are joined."""
    texts = ["", *(slot.text for slot in slots), ""]
    places = [at for at, slot in enumerate(slots) if slot.text]
    litres = {places[unit.start()] for unit in _LITRES.finditer("".join(texts))}
    for at, (before, slot, after) in enumerate(zip(texts, slots, texts[2:], strict=False)):
        if len(slot.choices) == 1:
            yield {slot.text: 0}
            continue
        odds = {text: each * (SPACE_ODDS if text == " " else 1) for text, each in slot.choices.items()}
        if _is_letter(slot.text) or slot.text.isdigit():
            for other in odds.keys() & set(_LOOKALIKES.get(slot.text, "")):
                odds[other] = max(odds[other], LOOKALIKE_ODDS * odds[slot.text])
            # Other letters stay letters, or the 5B of an address and the 2z of a formula would become numbers.
            digits = [text for text in _LOOKALIKES.get(slot.text, "") if text.isdigit()]
            allowed = [*filter(_is_letter, odds), *digits * (at not in litres), *[""] * slot.text.isalpha()]
        elif slot.text == " " and before.isdigit() and after.isdigit():
            allowed = [".", ","]
        elif not slot.text.strip() and _is_letter(before) and _is_letter(after):
            allowed = ["", *filter(_is_letter, odds), *[" "] * (odds.get(" ", 0) >= MIN_NEW_SPACE)]
        else:
            allowed = []
        own = odds[slot.text] or 1
        likely = {text: math.log(odds[text] / own) for text in allowed if odds.get(text, 0) > MIN_ODDS * own}
        yield {slot.text: 0, **likely}
