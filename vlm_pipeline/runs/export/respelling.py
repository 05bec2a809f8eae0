"""Tells a cell that a spreadsheet only spelt its own way, on saving a CSV file, from one that a person changed."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date
from decimal import Decimal
from functools import cache
from typing import Literal

from vlm_pipeline.runs.rows import cell_text

DateOrder = Literal["day", "month"]  # Which comes first.

_LONGEST = 40  # No number or date has more characters.
_GENERAL_WIDTH = 10  # Excel rounds a number only if it is at least this wide afterwards.
_LANGUAGES = ("en", "de", "fr", "es", "it", "pt", "nl", "sv", "da", "pl", "tr", "ru")
_TRUTHS = dict.fromkeys(("true", "wahr", "vrai", "verdadero", "vero", "verdadeiro", "waar", "sant", "prawda"), True)
_TRUTHS |= dict.fromkeys(("false", "falsch", "faux", "falso", "onwaar", "falskt", "fałsz"), False)
_NUMBER = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?")
_MONEY_AND_GAPS = re.compile(r"[\s$€£¥₹'’]")
_PARTS = re.compile(r"[0-9]+|[^\W\d_]+")
_ISO_DATE = re.compile(r"([0-9]{4}-[0-9]{2}-[0-9]{2})( [0-9:]+)?")
_DATE = re.compile(r"(\w+)[-/. ]+(\w+)[-/., ]+([0-9]+)\.?( [0-9]+:.*)?")
_TIME = re.compile(r"([0-9]{1,2}):([0-9]{2})(?::([0-9]{2}))? ?([ap]m)?", re.IGNORECASE)


def as_meant(cell: str, stored: object, order: DateOrder | None) -> object:
    """Return `stored` if the cell is only another spelling of it. A changed date or truth value gets its usual form."""
    if len(cell) > _LONGEST or not isinstance(stored, str | int | float):
        return cell
    text = cell_text(stored).strip()
    if cell == text:
        return cell
    truth = _TRUTHS.get(cell.lower())
    if truth is not None and isinstance(stored, bool):
        return truth
    if truth is not None:
        return stored if cell.isupper() and _TRUTHS.get(text.lower()) == truth else cell
    if iso := _ISO_DATE.fullmatch(text):
        day, time = _date_in(cell, order, iso[1])
        if day == iso[1] and _is_same_time(time, iso[2] or ""):
            return stored
        return day + time if day else cell
    is_same = _is_same_number(cell, stored) or _is_same_time(cell, text) or _is_taken_for_date(cell, text)
    return stored if is_same else cell


def date_order(pairs: Iterable[tuple[str, object]]) -> tuple[DateOrder | None, bool]:
    """Return the order that explains most of these cells by their stored values, and whether it is beyond doubt.

    Someone who swaps a day and a month leaves the same cell as a spreadsheet of another country does.
    """
    lead = 0
    for cell, stored in pairs:
        if isinstance(stored, str) and cell != stored and (iso := _ISO_DATE.fullmatch(stored)):
            day_first, month_first = _date_in(cell, "day", iso[1])[0], _date_in(cell, "month", iso[1])[0]
            if day_first != month_first and not (day_first and month_first):
                return ("day" if day_first else "month"), True
            lead += (day_first == iso[1]) - (month_first == iso[1])
    if not lead:
        return None, True
    return ("day" if lead > 0 else "month"), abs(lead) > 2


def may_be_respelt(text: str) -> bool:
    """Whether a spreadsheet may take this text for a number, a date, a time or a truth value."""
    parts = _PARTS.findall(text.lower()) if len(text) <= _LONGEST else []
    words = [part for part in parts if not part.isdigit() and part not in ("e", "am", "pm")]
    return bool(parts) and all(word in _TRUTHS or word in _months() for word in words)


def _date_in(cell: str, order: DateOrder | None, near: str) -> tuple[str | None, str]:
    """Return a cell's ISO date, if it has one, and the time after it. A short year is in the century of `near`."""
    found = _DATE.fullmatch(cell)
    numbers = _numbers(" ".join(found.groups()[:3])) if found else []
    if not found or len(numbers) != 3:
        return None, ""
    if len(found[1]) == 4 and found[1].isdigit():
        year, month, day = numbers
    elif not found[1].isdigit() or (found[2].isdigit() and order == "month" and "." not in cell):
        month, day, year = numbers
    elif not found[2].isdigit() or order == "day" or "." in cell or numbers[0] == numbers[1]:
        day, month, year = numbers
    else:
        return None, ""
    with suppress(ValueError, OverflowError):
        return date(year if year > 99 else int(near[:2]) * 100 + year, month, day).isoformat(), found[4] or ""
    return None, ""


def _is_same_number(cell: str, stored: str | float) -> bool:
    text = cell_text(stored).strip()
    if not isinstance(stored, str):
        readings = [_without_groups(_MONEY_AND_GAPS.sub("", cell), *marks) for marks in (",.", ".,")]
    elif "E" in cell:
        readings = [cell.replace(",", ".")]
    else:  # No spreadsheet adds zeros to a text, so a person did.
        readings = [cell] if len(cell) <= len(text) else []
    for reading in readings if _NUMBER.fullmatch(text) else ():
        if _NUMBER.fullmatch(reading):
            shown, exact = Decimal(reading), Decimal(text)
            is_rounded = "E" in cell or ("." in reading and len(reading) >= _GENERAL_WIDTH)
            last_place = Decimal(10) ** int(shown.as_tuple().exponent)
            if shown == exact or (is_rounded and abs(shown - exact) * 2 <= last_place):
                return True
            if len(text) > 15 and reading == text[:15].ljust(len(text), "0"):  # A spreadsheet keeps 15 digits.
                return True
    return False


def _without_groups(text: str, group: str, point: str) -> str:
    """Return a number with no marks between its thousands, and with a decimal point. It is empty if they do not fit."""
    whole, mark, rest = text.partition(point)
    first, *groups = whole.split(group)
    if group in rest or any(len(each) != 3 for each in groups) or (groups and first.lstrip("-") == "0"):
        return ""
    if len(rest) == 3 and rest.endswith("0"):  # Whoever types 125,000 over 125 means thousands.
        return ""
    return whole.replace(group, "") + ("." if mark else "") + rest


def _is_same_time(cell: str, text: str) -> bool:
    """Excel leaves out the seconds after a date."""
    shown, exact = _TIME.fullmatch(cell.strip()), _TIME.fullmatch(text.strip())
    if not shown or not exact:
        return cell == text
    return _minutes(shown) == _minutes(exact) and shown[3] in (None, exact[3] or "00")


def _minutes(time: re.Match[str]) -> int:
    hour = int(time[1]) % 12 + 12 * (time[4].lower() == "pm") if time[4] else int(time[1])
    return hour * 60 + int(time[2])


def _is_taken_for_date(cell: str, text: str) -> bool:
    """Whether the cell is the text as a date: 3/4/2024 for 03/04/24, 2-Jan for 1-2, or 12. Mai for 12.5."""
    shown, exact = _with_short_years(cell), _with_short_years(text)
    if len(shown) == 2 and any(map(str.isalpha, cell)):
        return sorted(shown) == sorted(exact)
    return len(shown) == 3 and shown == exact and bool(_DATE.fullmatch(cell) and _DATE.fullmatch(text))


def _with_short_years(text: str) -> list[int]:
    return [number % 100 if 1900 < number < 2100 else number for number in _numbers(text)]


def _numbers(text: str) -> list[int]:
    """Return the numbers and months of a text that holds nothing else."""
    parts = _PARTS.findall(text.lower()) if len(text) <= _LONGEST else []
    numbers = [int(part) if part.isdecimal() else _months().get(part) for part in parts]
    return [] if None in numbers else [number for number in numbers if number is not None]


@cache
def _months() -> dict[str, int]:
    from babel.dates import get_month_names  # It is slow to import.

    months = {"mrz": 3}  # as Windows has it
    for language in _LANGUAGES:
        for number, name in get_month_names("wide", locale=language).items():
            months |= dict.fromkeys((name.lower(), name.lower()[:4]), number)
            months.setdefault(name.lower()[:3], number)
    return months
