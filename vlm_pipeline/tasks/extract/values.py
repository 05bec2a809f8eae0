"""Numbers and dates, as documents print them and as models repeat them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from decimal import Decimal
from functools import cache
from typing import Literal, NamedTuple

from vlm_pipeline.tasks.extract.terms import fold

DecimalMark = Literal[".", ","]
DateOrder = Literal["day-first", "month-first", "year-first"]

_NUMBER = re.compile(
    r"""\d{1,3}(?:[ '’\xa0\u202f]\d{3}(?!\d))+(?:[.,]\d+)?  # thousands set off by spaces or apostrophes
    | \d+(?:[.,][ ]|[ ][.,])\d\d(?![\d.,:/%]|[ ]%)          # a reader's stray space beside the decimal mark
    | \d[\d.,]*\d | \d | (?<![\w.])\.\d+""",
    re.VERBOSE,
)
_MINUS = re.compile(r"(?<![a-z\d-])[-−–](?:(?:[^\w\s.]|[A-Z]{1,3}) ?)?$")
_COUNTS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905

_MONTH_LANGUAGES = "en de de_AT fr es it pt nl ms id sv da nb fi pl cs tr ro hu ru".split()  # noqa: SIM905
_NAME = r"(?<![^\W\d])(?P<month>[^\W\d_]{3,12})"
_DAY, _GAP = r"(?P<day>\d\d?)(?:st|nd|rd|th|er|º)?", r"(?:[ ,./-]|\bof\b|\bdel?\b){0,4}"
_YEAR = r"['’]?(?P<year>(?:19|20)\d\d|\d\d)"
_TWO_NUMBERS = r"(?P<first>\d\d?) ?(?P<mark>[-/.]) ?(?P<second>\d\d?)"
_END = r"(?:(?![\d:]|[.,]\d\d(?![\d:]))|(?=\d\d?:\d\d))"  # a reader may join the time to the date
_DATE_FORMS = [
    re.compile(rf"(?=({form}){_END})", re.IGNORECASE)
    for form in (
        r"(?<!\d)(?P<year>(?:19|20)\d\d) ?[-/.年년] ?(?P<month>\d\d?) ?[-/.月월] ?(?P<day>\d\d?)",
        rf"(?<!\d)(?<!\d[-/.]){_TWO_NUMBERS} ?(?P=mark) ?{_YEAR}(?![-/]\d+(?![\d:]))",
        rf"(?<!\d)(?P<year>(?:19|20)\d\d){_GAP}{_NAME}{_GAP}{_DAY}",
        rf"(?<!\d)(?<!\d[:.,]){_DAY}{_GAP}{_NAME}{_GAP}{_YEAR}",
        rf"{_NAME}{_GAP}{_DAY}(?!\d){_GAP}{_YEAR}",
        r"(?<![\w-])(?P<year>(?:19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)(?![\w-])",
        r"(?P<first>[0-3]\d)(?P<mark>/)(?P<second>[0-3]\d)/(?P<year>20\d\d)",  # even where it is joined to a number
    )
]
_CENTURY_PIVOT = 69  # as in POSIX: 68 is 2068, and 69 is 1969


class Number(NamedTuple):
    """A number as it is written, before the document's conventions say what it means."""

    start: int
    end: int
    digits: str  # with its marks, and no spaces
    is_negative: bool

    @property
    def decimal_mark(self) -> DecimalMark | None:
        """The mark that can only be a decimal one."""
        whole, mark, decimals = self._parts
        is_grouping = mark in whole or (len(decimals) == 3 and whole.isdigit() and 0 < int(whole) < 1000)
        if not mark or (is_grouping and len(decimals) == 3):
            return None
        return "." if mark == "." else ","

    @property
    def is_ambiguous(self) -> bool:
        """Whether it has one mark before three digits, as 1.250 has."""
        whole, mark, _ = self._parts
        return bool(mark) and mark not in whole and self.decimal_mark is None

    @property
    def has_cents(self) -> bool:
        return self.decimal_mark is not None and len(self._parts[2]) == 2

    def value(self, decimal_mark: DecimalMark | None) -> Decimal:
        """`decimal_mark` settles an ambiguous number. With none, its mark sets off thousands."""
        whole, mark, decimals = self._parts
        if not (self.decimal_mark or (self.is_ambiguous and mark == decimal_mark)):
            whole, decimals = self.digits, ""
        value = Decimal(f"0{re.sub(r'[.,]', '', whole)}.{decimals}")
        return -value if self.is_negative and value else value

    @property
    def _parts(self) -> tuple[str, str, str]:
        return self.digits.rpartition("." if self.digits.rfind(".") > self.digits.rfind(",") else ",")


class Date(NamedTuple):
    """A date as it is written, with what it means in each order that makes sense of it."""

    start: int
    end: int
    readings: dict[DateOrder, date]
    mark: str  # between its numbers, if their order is not plain from their form

    def value(self, order: DateOrder | None) -> date:
        return self.readings.get(order or "day-first") or next(iter(self.readings.values()))

    @property
    def is_ambiguous(self) -> bool:
        """Whether day and month could be the other way round."""
        return len({each for order, each in self.readings.items() if order != "year-first"}) > 1


def find_numbers(text: str) -> Iterator[Number]:
    """Each well-formed number. A date or a version is none."""
    text = re.sub(r"\d", lambda digit: str(int(digit[0])), text)  # of any script
    at = 0
    while found := _NUMBER.search(text, at):
        start, at = found.span()
        before, written = text[:start], found[0]
        if re.fullmatch(r"\d+ \d{3}\.\d+", written) and not re.search(r"(?:[^\w\s:]|\b[A-Z]{1,3}) ?$", before):
            at = start + written.index(" ")  # where the decimal mark is a point, this is a quantity and a price
        digits = re.sub(r"[^\d.,]", "", text[start:at])
        if not re.fullmatch(r"\d*(?:[.,]\d+)?|\d{1,3}(?:[.,]\d{2,3})*[.,]\d{3}(?:[.,]\d+)?", digits):
            continue
        after = text[at:]
        is_bracketed = not digits.isdigit() and "(" in before[-4:] and after.startswith(")")
        yield Number(start, at, digits, bool(is_bracketed or _MINUS.search(before) or re.match(r"-(?![\w-])", after)))


def pick_number(text: str) -> Number | None:
    """The one number in a model's answer or, of several, the last that has decimals."""
    found = list(find_numbers(text))
    if found:
        return next((each for each in reversed(found) if each.decimal_mark), found[0])
    counts = [_COUNTS.index(word) for word in re.findall(r"\w+", text.lower()) if word in _COUNTS]
    return Number(0, len(text), str(counts[0]), False) if counts else None


def find_dates(text: str) -> list[Date]:
    """Each date, from the left. Four digits are the year wherever they stand, and a number over 12 is the day."""
    dates: list[Date] = []
    for form in _DATE_FORMS:
        for found in form.finditer(text):
            start, end = found.span(1)
            if not any(start < each.end and each.start < end for each in dates):
                readings = _readings(found.groupdict())
                dates += [Date(start, end, readings, found.groupdict().get("mark", ""))] if readings else []
    return sorted(dates, key=lambda each: each.start)


def without_dates(text: str) -> str:
    """With NUL in place of each date's characters. Eight plain digits stay, since they may be any number."""
    for printed in find_dates(text):
        if not text[printed.start : printed.end].isdigit():
            text = text[: printed.start] + "\0" * (printed.end - printed.start) + text[printed.end :]
    return text


def _readings(parts: dict[str, str]) -> dict[DateOrder, date]:
    orders: dict[DateOrder, tuple[str, str, str]]
    if "first" in parts:
        first, second, last = parts["first"], parts["second"], parts["year"]
        orders = {"day-first": (last, second, first), "month-first": (last, first, second)}
        if len(first) == len(last) == 2:
            orders["year-first"] = first, second, last
    else:
        orders = {"day-first": (parts["year"], parts["month"], parts["day"])}
    readings = {}
    for order, (year, month, day) in orders.items():
        century = 0 if len(year) == 4 else 2000 if int(year) < _CENTURY_PIVOT else 1900
        with suppress(ValueError, KeyError):
            readings[order] = date(
                century + int(year), int(month) if month.isdigit() else _months()[fold(month)], int(day)
            )
    return readings


@cache
def _months() -> dict[str, int]:
    from babel.dates import get_month_names

    months = {"sept": 9, "mrz": 3}
    for language in _MONTH_LANGUAGES:
        for width in ("wide", "abbreviated"):
            for number, name in get_month_names(width, locale=language).items():
                months.setdefault(fold(name), number)
    return months
