"""Amounts and dates, as receipts print them and as models repeat them."""

import re
from contextlib import suppress
from datetime import date
from typing import NamedTuple

_NUMBER = re.compile(r"\d{1,3}(?:[ '’\xa0\u202f]\d{3}(?!\d))+(?:[.,]\d+)?|\d[\d.,]*\d|\d|(?<![\w.])\.\d+")
_MINUS = re.compile(r"(?<![a-z\d])[-−](?:(?:[^\w\s]|[A-Z]{1,3}) ?)?$")
_COUNTS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905

# How the months' names begin in English, German, French, Spanish, Italian, Portuguese, Dutch and Malay.
_MONTHS = (
    *("jan|jän|ene|gen", "feb|f[eé]v", "m[aä]r|mrz|mrt|maa|mac", "a[pbv]r", "ma[iyg]|mei", "jun|juin|giu"),
    *("jul|juil|lug", "aug|ao[uû]|ago|ogo", "se[pt]", "o[ckut]t", "nov", "d[eé][cz]|di[cs]"),
)
_NAME = rf"(?:{'|'.join(_MONTHS)})[^\W\d]*"
_DAY, _GAP, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th|er)?", r"(?:[\s,./-]|\bof\b|\bde\b)*", r"'?(?P<year>\d{4}|\d\d)"
_FORMS = [
    re.compile(rf"(?<!\d){form}(?![\d:])", re.IGNORECASE)
    for form in (
        r"(?P<year>\d{4})\s*[-/.年년]\s*(?P<month>\d\d?)\s*[-/.月월]\s*(?P<day>\d\d?)",
        rf"(?P<first>\d\d?) ?[-/.] ?(?P<second>\d\d?) ?[-/.] ?{_YEAR}",
        rf"(?P<year>\d{{4}}){_GAP}(?P<month>{_NAME}){_GAP}{_DAY}",
        rf"{_DAY}{_GAP}(?P<month>{_NAME}){_GAP}{_YEAR}",
        rf"\b(?P<month>{_NAME}){_GAP}{_DAY}(?!\d){_GAP}{_YEAR}",
        r"(?P<year>(?:19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)",
    )
]
_CENTURY_PIVOT = 69  # as in POSIX: 68 is 2068, and 69 is 1969


class Date(NamedTuple):
    value: date
    is_ambiguous: bool  # day and month could be the other way round
    printed: str


def read_number(text: str) -> float | None:
    """The one number in the text or, of several, the last that has decimals."""
    text = re.sub(r"\d", lambda digit: str(int(digit[0])), text)  # of any script
    found = list(_NUMBER.finditer(text))
    if not found:
        return next((float(_COUNTS.index(word)) for word in re.findall(r"\w+", text.lower()) if word in _COUNTS), None)
    chosen = next((each for each in reversed(found) if re.search(r"[.,]\d\d?$", each[0])), found[0])
    digits, before, after = chosen[0], text[: chosen.start()], text[chosen.end() :]
    whole, mark, decimals = digits.rpartition("." if digits.rfind(".") > digits.rfind(",") else ",")
    # A mark that repeats sets off thousands, and so does a lone comma before three digits.
    if mark in whole or (mark == "," and len(decimals) == 3 and whole.isdigit() and int(whole) > 0):
        if mark and len(decimals) != 3:
            return None  # a date, or a version
        whole, decimals = digits, ""
    value = float(f"0{re.sub(r'[^0-9]', '', whole)}.{decimals}")
    is_bracketed = decimals and "(" in before[-4:] and after.startswith(")")
    return -value if is_bracketed or _MINUS.search(before) or re.match(r"-(?!\w)", after) else value


def read_date(text: str, month_first: bool) -> Date | None:
    """Four digits are the year wherever they stand, and a number over 12 is the day. `month_first` settles the rest."""
    for found in (found for form in _FORMS for found in form.finditer(text)):
        parts, is_ambiguous = found.groupdict(), False
        if "first" in parts:
            day, month = int(parts["first"]), int(parts["second"])
            is_ambiguous = day != month and max(day, month) <= 12
            day, month = (month, day) if month > 12 or (month_first and day <= 12) else (day, month)
        else:
            day, month = int(parts["day"]), _month(parts["month"])
        year = int(parts["year"])
        with suppress(ValueError):
            century = 0 if len(parts["year"]) == 4 else 2000 if year < _CENTURY_PIVOT else 1900
            return Date(date(century + year, month, day), is_ambiguous, found[0])
    return None


def _month(text: str) -> int:
    names = (number for number, name in enumerate(_MONTHS, 1) if re.match(name, text, re.IGNORECASE))
    return int(text) if text.isdigit() else next(names)
