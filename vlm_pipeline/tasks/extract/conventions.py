"""How a document writes numbers, dates and money, worked out from the document itself."""

import re
import tomllib
from collections import Counter
from functools import cache, cached_property
from importlib.resources import files
from typing import Any, NamedTuple

from vlm_pipeline.tasks.extract.values import (
    Date,
    DateOrder,
    DecimalMark,
    Number,
    find_dates,
    find_numbers,
    without_dates,
)

# A country's name may be the customer's, or a cheese's. A currency or a tax is the issuer's own.
_NAME_VOTES, _MARK_VOTES, _CURRENCY_VOTES = 1, 2, 3
_NOT_COUNTRIES = {"Georgia", "Jersey", "Jordan", "Chad", "Turkey", "Chile", "China"}  # as often something else
NO_CURRENCY = "No currency is printed, and the country is not clear."
_GENERIC_DOMAINS = {"CO", "IO", "ME", "TV", "AI", "LY", "FM", "CC", "TO"}


class Currency(NamedTuple):
    code: str
    sign: str  # as printed, or empty if only the country gives it away
    doubt: str = ""

    def is_in(self, text: str) -> bool:
        return self.sign.upper() in map(str.upper, re.findall(sign_pattern(), text))


@cache
def _regions() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("regions.toml").read_text("utf-8"))


@cache
def _currencies() -> dict[str, str]:
    """Each country's, today."""
    from babel.core import get_global

    return {
        country: code
        for country, history in get_global("territory_currencies").items()
        for code, _, end, is_tender in reversed(history)
        if is_tender and end is None
    }


@cache
def _signs() -> dict[str, list[str]]:
    codes = {code: [code] for code in _currencies().values()}
    return codes | dict(_regions()["signs"])


@cache
def sign_pattern() -> str:
    """A regular expression for any currency's sign or code."""
    spellings = {spelling for sign in _signs() for spelling in (sign, sign.upper())}
    return "|".join(
        ("(?<![A-Za-z])" if sign[0].isascii() and sign[0].isalpha() else "")
        + re.escape(sign)
        + ("(?![A-Za-z])" if sign[-1].isalpha() else "")
        for sign in sorted(spellings, key=lambda each: (-len(each), each))
    )


@cache
def _country_names() -> dict[str, str]:
    from babel import Locale

    names = {name: code for code, name in Locale("en").territories.items() if code in _currencies()}
    for code in _regions()["calling_codes"].values():
        names[_locale(code).territories[code]] = code
    return {name.casefold(): code for name, code in names.items() if name not in _NOT_COUNTRIES}


def _locale(country: str) -> Any:
    from babel import Locale, UnknownLocaleError

    try:
        return Locale.parse(f"und_{country}")
    except UnknownLocaleError:
        return Locale("en", "001")


class Conventions:
    """`date_order` is the user's word, which outweighs the document's."""

    def __init__(self, text: str, date_order: DateOrder | None = None) -> None:
        self._text, self._given_order = text, date_order

    @cached_property
    def countries(self) -> list[str]:
        """The countries that the document points to about equally, likeliest first."""
        votes: Counter[str] = Counter()
        for country, mark in _regions()["marks"].items():
            votes[country] += _MARK_VOTES * bool(re.search(mark, self._text.replace("\t", "\n"), re.MULTILINE))
        for country in self._coded_countries():
            votes[country] += _MARK_VOTES
        for part in set(re.split(r"\s*[,\t\n.]\s*|\s*\d+\s*| - ", self._text.casefold())):
            if part in _country_names():
                votes[_country_names()[part]] += _NAME_VOTES
        for sign in self._printed_signs:
            code, *others = _signs()[sign]
            # Dollars are charged the world over, and a code's first letters are its country's.
            if not others and code not in ("USD", "EUR", *_regions()["wordlike_codes"]) and code[:2] in _currencies():
                votes[code[:2]] += _CURRENCY_VOTES
        most = max(votes.values(), default=0)
        return [country for country, count in votes.most_common() if 2 * count > most]

    @cached_property
    def decimal_mark(self) -> DecimalMark | None:
        """The one that the document's unambiguous numbers use."""
        rows = map(without_dates, self._text.splitlines())
        marks = Counter(each.decimal_mark for row in rows for each in find_numbers(row) if each.has_cents)
        return marks.most_common(1)[0][0] if marks else None

    def mark_for(self, number: Number, is_money: bool) -> tuple[DecimalMark | None, bool]:
        """The decimal mark by which to read a number, and whether that is certain."""
        if not number.is_ambiguous:
            return None, True
        if is_money and self.currency and not self.currency.doubt:
            from babel.numbers import get_currency_precision

            if get_currency_precision(self.currency.code) == 3:
                return ".", "," not in number.digits  # Tunisia writes twelve and a half dinars as 12,500.
            return self.decimal_mark, True
        if self.decimal_mark:
            return self.decimal_mark, True
        marks = {_decimal_mark_of(country) for country in self.countries or self._hinted_countries}
        if len(marks) == 1 and not is_money:
            return marks.pop(), True
        # Money hardly ever has three decimals, and a comma before three digits hardly ever is a decimal mark.
        return None if is_money else ".", "," in number.digits

    def order_for(self, printed: Date) -> tuple[DateOrder | None, bool]:
        """The order in which to read a date, and whether that is certain."""
        if self._given_order:
            return self._given_order, True
        orders = {_date_order_of(country) for country in self.countries or self._hinted_countries}
        if orders == {"year-first"} and "year-first" in printed.readings:
            return "year-first", True
        if not printed.is_ambiguous:
            return None, True
        shown = {order for mark, order in self._shown_orders if mark == printed.mark}
        if len(shown) == 1:
            return shown.pop(), True
        if orders in ({"day-first"}, {"month-first"}):
            return orders.pop(), True
        signs = {code for sign in self._printed_signs for code in _signs()[sign][:1]}
        if not orders and (printed.mark == "." or self.decimal_mark == "," or "EUR" in signs):
            return "day-first", True
        is_american = self.countries[:1] == ["US"] or (not self.countries and "USD" in signs)
        return "month-first" if is_american else "day-first", False

    @cached_property
    def currency(self) -> Currency | None:
        local = [_currencies()[country] for country in self.countries]
        signs = self._printed_signs.copy()
        for code in _regions()["wordlike_codes"]:
            if code not in local:
                del signs[code]
        if not signs:
            return Currency(local[0], "", "" if len(set(local)) == 1 else NO_CURRENCY) if local else None
        (sign, count), *others = signs.most_common()
        meanings = _signs()[sign]
        named = [other for other, _ in others if other in meanings]
        fitting = named or (meanings if len(meanings) == 1 else [code for code in local if code in meanings])
        if len(set(fitting)) != 1:
            return Currency((fitting or local or meanings)[0], sign, f"The sign {sign} has several meanings.")
        rivals = [other for other, times in others if fitting[0] not in _signs()[other] and 2 * times > count]
        return Currency(fitting[0], sign, f"Both {sign} and {rivals[0]} are printed." if rivals else "")

    @cached_property
    def _printed_signs(self) -> Counter[str]:
        """A sign of letters counts only beside a number, in brackets or alone, since it may be a word too."""
        by_capitals = {sign.upper(): sign for sign in _signs()}
        signs: Counter[str] = Counter()
        for found in re.finditer(sign_pattern(), self._text):
            before, after = self._text[max(found.start() - 8, 0) : found.start()], self._text[found.end() :][:14]
            is_beside = re.match(r"[.: \t]{0,3}-?\d+[., ]\d\d|\)", after) or re.search(r"\d[., ]\d{2,3}[ \t]?$", before)
            is_alone = before[-1:] in "\t\n" and after[:1] in "\t\n" and len(found[0]) == 3
            is_code = len(found[0]) == 3 and re.match(r" ?\d", after)
            if not (found[0].isascii() and found[0].isalpha()) or is_beside or is_alone or is_code:
                signs[by_capitals[found[0].upper()]] += 1
        return signs

    @cached_property
    def _shown_orders(self) -> set[tuple[str, DateOrder]]:
        """The mark and the order of each date that can be read in only one way."""
        dates = (each for row in self._text.splitlines() for each in find_dates(row))
        return {(each.mark, next(iter(each.readings))) for each in dates if _shows_order(each)}

    @cached_property
    def _hinted_countries(self) -> list[str]:
        return [country for country, hint in _regions()["hints"].items() if re.search(hint, self._text)]

    def _coded_countries(self) -> set[str]:
        """From telephone numbers, web addresses, and bank and VAT numbers."""
        calling = _regions()["calling_codes"]
        dialled = re.findall(r"\+ ?\(?(\d{1,3})[\d ()./-]{7}", self._text)
        codes = {calling.get(digits[:length]) for digits in dialled for length in (1, 2, 3)}
        domains = re.findall(r"(?i)(?:www\.|\w@)[\w.-]+\.([a-z]{2})(?![\w.])", self._text)
        codes |= {domain.upper() for domain in domains} - _GENERIC_DOMAINS
        codes |= set(re.findall(r"(?i:iban|vat|ust|uid|tva|btw|iva)\b.{0,16}?\b([A-Z]{2})U? ?\d[\d ]", self._text)) & {
            *calling.values()
        } - {"NO", "ID"}
        return {code for code in codes if code and code in _currencies()}


def _shows_order(printed: Date) -> bool:
    return ("day-first" in printed.readings) != ("month-first" in printed.readings)


def _date_order_of(country: str) -> DateOrder | None:
    if country in _regions()["mixed_date_order"]:
        return None
    if country in _regions()["year_first"]:
        return "year-first"
    return "month-first" if _locale(country).date_formats["short"].pattern.startswith("M") else "day-first"


def _decimal_mark_of(country: str) -> DecimalMark:
    from babel.numbers import get_decimal_symbol

    return "," if get_decimal_symbol(_locale(country)) == "," else "."
