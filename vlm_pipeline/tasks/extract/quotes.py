"""Compares the numbers in a free answer with the print that they seem to quote."""

import re
import unicodedata
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import closing
from dataclasses import replace
from functools import cached_property

from vlm_pipeline.answers import Chunk, Chunks

_NUMBER = re.compile(r"(?<![\w.,])\d+(?:[.,]\d+)*")
_OPEN_NUMBER = re.compile(r"\w*\d[\d.,]*$")
_ROUNDED_OR_YEAR = re.compile(
    r"\b(?:(?:about|around|roughly|approximately|nearly|almost|over|under|than) \W?|(?:in|since) )$", re.IGNORECASE
)
_CONTEXT = 20  # characters before a number that show how it is meant
_MIN_DIGITS = 2  # of a number that is worth reading the print for
_MIN_TELLING_DIGITS = 4  # from which being nearly the same is no accident


def with_printed_numbers(chunks: Chunks, read_print: Callable[[], str]) -> Chunks:
    """Complete a number that is cut short, and note one that is a digit off. The print is read at the first number.

    A number is held back until it has ended.
    """
    checker, held, sent = _NumberChecker(read_print), "", ""
    with closing(chunks):
        for chunk in chunks:
            text = held + chunk.text
            is_open = not chunk.answer or chunk.answer.finish_reason != "stop"
            unfinished = _OPEN_NUMBER.search(text) if is_open else None
            text, held = (text[: unfinished.start()], unfinished[0]) if unfinished else (text, "")
            text = checker.corrected(text, before=sent[-_CONTEXT:]) + (held if chunk.answer else "")
            sent += text
            if chunk.answer and checker.notes:
                notes = (*chunk.answer.notes, *checker.notes)
                yield Chunk(text, replace(chunk.answer, text=sent, notes=notes), chunk.thinking)
            elif text or chunk.answer or chunk.thinking or not chunk.text:
                yield replace(chunk, text=text)


class _NumberChecker:
    def __init__(self, read_print: Callable[[], str]) -> None:
        self.notes: list[str] = []
        self._read_print = read_print

    def corrected(self, text: str, before: str) -> str:
        """`before` has been sent already, and only shows what the text follows."""
        whole = _NUMBER.sub(
            lambda found: found[0] if found.start() < len(before) else self._checked(found), before + text
        )
        return whole[len(before) :]

    def _checked(self, found: re.Match[str]) -> str:
        number, digits = found[0], _digits(found[0])
        if len(digits) < _MIN_DIGITS or any(digits in _spellings(each) for each in self._printed):
            return number
        longer = [each for each in self._printed if _is_cut_from(number, each)]
        if len(longer) == 1 and not _may_be_count(found) and not _is_meant_so(found):
            self.notes.append(f"The model wrote {number}, which was completed from the print to {longer[0]}.")
            return longer[0]
        near = [each for each in self._printed if _is_one_digit_off(digits, _digits(each))]
        if len(near) == 1:  # it may have been worked out, so it is left as it is
            self.notes.append(f"{number} is not in the print, which has {near[0]}.")
        return number

    @cached_property
    def _printed(self) -> set[str]:
        try:
            return set(re.findall(r"\d+(?:[.,]\d+)*", self._read_print()))
        except CancelledError:
            return set()


def _digits(number: str) -> str:
    return re.sub(r"\D", "", number)


def _spellings(printed: str) -> tuple[str, str]:
    """Its digits, with and without decimals that are all zero."""
    return _digits(printed), _digits(re.sub(r"[.,]0+$", "", printed))


def _may_be_count(found: re.Match[str]) -> bool:
    """A bare 12, or the 150 in "150 people", is no price that was cut short."""
    has_sign = any(unicodedata.category(each) == "Sc" for each in found.string[: found.start()][-2:])
    has_noun = re.match(r" [^\W\d]", found.string[found.end() :])
    return not has_sign and (len(found[0]) <= _MIN_DIGITS or bool(has_noun))


def _is_meant_so(found: re.Match[str]) -> bool:
    """Whether it is rounded, a year, or part of a date, a range or a telephone number."""
    before, after = found.string[: found.start()][-_CONTEXT:], found.string[found.end() :]
    return bool(_ROUNDED_OR_YEAR.search(before) or re.search(r"\d[-–/:]$", before) or re.match("[-–/:]", after))


def _is_cut_from(number: str, printed: str) -> bool:
    """At its decimals, or within a long run of digits. A year or a day is no cut-off date."""
    rest = printed.removeprefix(number)
    is_long = len(_digits(number)) > _MIN_TELLING_DIGITS and rest.isdigit()
    return rest != printed and (is_long or bool(re.fullmatch(r"(?:[.,]\d{3})*[.,]\d{1,3}", rest)))


def _is_one_digit_off(digits: str, printed: str) -> bool:
    return len(digits) == len(printed) >= _MIN_TELLING_DIGITS and sum(map(str.__ne__, digits, printed)) == 1
