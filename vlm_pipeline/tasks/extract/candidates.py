"""Every amount, date and identifier that a document prints, each with the terms that its labels name."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from decimal import Decimal
from functools import cache
from typing import Any

from vlm_pipeline.tasks.extract.conventions import Conventions, sign_pattern
from vlm_pipeline.tasks.extract.document import Excerpt, PrintedDocument, PrintedRow
from vlm_pipeline.tasks.extract.terms import LABEL, LOOSE_LABEL, Term, fold, is_label, known_terms, label_in
from vlm_pipeline.tasks.extract.values import Number, find_dates, find_numbers, without_dates

WEAK_LABEL = 1.0  # the worth of a label that several values share, such as a column's heading
TIME = re.compile(r"(?<![\d.,])\d\d?:\d\d(?::\d\d)?")
PERCENTAGE = re.compile(r"(\d{1,2}(?:[.,]\d{1,3})?) ?%")

_IDENTIFIER = re.compile(r"(?:\b[A-Z]{1,4}[ -])?(?<![^\W_])(?=[\w/.-]*\d)[^\W_](?:[\w/.-]*[^\W_])?")
_UNIT = re.compile(r" ?(?:kg|g|ml|l|lb|oz|cm|mm|x|pcs?)\b", re.IGNORECASE)
_MAX_LABEL_WORDS = 8  # more is a sentence
_MAX_NUMBER_LENGTH = 18
_MAX_PLAIN_DIGITS = 8  # of an amount with no mark or sign
_MAX_YEARS_AHEAD = 10  # of a two-digit year that is believed
_END_OF_LABEL = 1.5  # the worth of "Message to:" for a field `to`
_HINT = 0.25  # the worth of a word that a longer label has outweighed
PRICE = re.compile(r"\d[.,]\d\d")


@dataclass(frozen=True, eq=False)
class Candidate:
    value: Any
    excerpt: Excerpt
    labels: dict[str, float] = field(default_factory=dict)  # what each term's label is worth here
    doubt: str = ""  # about how it is to be read
    is_money: bool = False  # by its look
    number: Number | None = None  # as it is written in its row
    named_in_row: str = ""  # the term that the words beside it name, as against a heading over it

    @property
    def row(self) -> PrintedRow:
        return self.excerpt.row


def find_amounts(document: PrintedDocument, terms: Sequence[Term], conventions: Conventions) -> list[Candidate]:
    """All numbers that are not part of a date, a time, a percentage or a code."""
    amounts: list[Candidate] = []
    for row in document.rows:
        numbers = dict(_numbers_in(row, conventions))
        money = [number for number, is_money in numbers.items() if is_money]
        is_alone = len(numbers) == 1 and not fold(_without_signs(row.text))
        for number, is_money in numbers.items():
            excerpt = row.span(number.start, number.end)
            if is_money:
                labels = _labels_of_money(
                    number, money, row.text, _bare_label(excerpt, document) if is_alone else "", terms
                )
            else:
                labels = _labels_of_count(number, money, row.text, terms, conventions)
            named_in_row = next(iter(labels), "")
            may_be_headed = is_money or conventions.decimal_mark is None
            heading = (
                document.above(excerpt) if may_be_headed and max(labels.values(), default=0) <= WEAK_LABEL else None
            )
            label = heading and not PRICE.search(heading.row.text) and label_in(_words_over(heading, excerpt), terms)
            if label:
                labels[label.term] = label.worth - 1 if is_alone else WEAK_LABEL
            value, doubt = read_amount(number, conventions, is_money=True)
            doubt = doubt or _spaced_thousands_doubt(number, row.text)
            amounts.append(Candidate(value, excerpt, labels, doubt, is_money, number, named_in_row))
    return amounts


def _spaced_thousands_doubt(number: Number, text: str) -> str:
    """Doubt the 250.00 of "1 250.00", which was taken for a quantity and a price."""
    count = re.search(r"(?<![\w.,])\d{1,3} $", text[: number.start])
    if count and re.fullmatch(r"\d{3}\.\d+", number.digits):
        return f"{count[0]}{number.digits} may be one number, with a space after its thousands."
    return ""


def _bare_label(amount: Excerpt, document: PrintedDocument) -> str:
    """A few words with no amount of their own: in the row before or, on a slanting page, half a row lower."""
    row, box = amount.row, amount.box
    before, after = document.rows[max(row.index - 1, 0) : row.index], document.rows[row.index + 1 : row.index + 2]
    lower = [each for each in after if each.cells[0].box.top < box.bottom]
    bare = (each for each in (*lower, *before) if each.page == row.page and not PRICE.search(each.text))
    return next((each.text for each in bare if len(each.text.split()) <= _MAX_LABEL_WORDS // 2), "")


def _labels_of_money(
    number: Number, money: list[Number], text: str, bare_label: str, terms: Sequence[Term]
) -> dict[str, float]:
    """A label reaches past a count or a rate, as in "Total 3 items 9.50". Past another amount, it is shared."""
    start = max((each.end for each in money if each.end <= number.start), default=0)
    own_words = _without_signs(text[start : number.start])
    if len(fold(own_words).split()) > _MAX_LABEL_WORDS:
        return {}
    own = label_in(own_words, terms)
    label = own or label_in(_without_signs(text[: number.start]) + bare_label, terms)
    if label is None:
        return {}
    following = next((each for each in money if each.start > number.start), None)
    is_shared = (start > 0 and not own) or (following and not label_in(text[number.end : following.start], terms))
    labels = {label.term: WEAK_LABEL if is_shared else label.worth}
    # "Total with some misread word GST" may be the total after all, if the sums say so.
    loose = label_in(own_words, [replace(term, labels=(), more_labels=()) for term in terms if term.unlabelled])
    return labels | {loose.term: _HINT} if loose and loose.term not in labels else labels


def _labels_of_count(
    number: Number, money: list[Number], text: str, terms: Sequence[Term], conventions: Conventions
) -> dict[str, float]:
    """A number that does not look like money needs its label right before it."""
    label = label_in(_without_signs(text[: number.start]), terms, at_end=True)
    words_between = re.search(r"\d[^\w]*$|#\W*$", PERCENTAGE.sub("", text[: number.start]))
    if label is None or words_between or re.match(r"0\d", number.digits):
        return {}
    is_price = label.term in known_terms() and label.term != "count"
    if is_price and (money or len(number.digits) > _MAX_PLAIN_DIGITS):
        return {}
    return {label.term: WEAK_LABEL if is_price and conventions.decimal_mark else label.worth}


def read_amount(number: Number, conventions: Conventions, is_money: bool) -> tuple[Decimal, str]:
    """A number's value, and a doubt if the document leaves its separator open."""
    mark, is_certain = conventions.mark_for(number, is_money)
    return number.value(mark), "" if is_certain else f"The mark in {number.digits} may set off thousands or decimals."


def find_printed_dates(document: PrintedDocument, terms: Sequence[Term], conventions: Conventions) -> list[Candidate]:
    dates = []
    for row in document.rows:
        start = 0
        for printed in find_dates(row.text):
            excerpt = row.span(printed.start, printed.end)
            order, is_certain = conventions.order_for(printed)
            doubt = "" if is_certain else f"Nothing shows whether {excerpt.text} has the day or the month first."
            value = printed.value(order)
            # It may be a birth in the last century, or a year of another calendar.
            if str(value.year) not in excerpt.text and value.year > date.today().year + _MAX_YEARS_AHEAD:
                doubt = f"The year of {excerpt.text} has two digits, and {value.year} is far ahead."
            labels = _labels_of(excerpt, row.text[start : printed.start], document, terms)
            dates.append(Candidate(value, excerpt, labels, doubt))
            start = printed.end
    return dates


def find_identifiers(document: PrintedDocument, terms: Sequence[Term]) -> list[Candidate]:
    """Words with a digit in them that a label stands right before, or over."""
    identifiers = []
    for row in document.rows:
        text, start = _masked(row.text), 0
        for found in _IDENTIFIER.finditer(text):
            at = found.start()
            prefix = re.match(r"[A-Z]{1,4} ", found[0])
            if prefix and not text[:at].rstrip().endswith((":", "#", ".")):  # it is the end of the label
                at += prefix.end()
            joined_label = re.match(r"(?i)(?:no|nr)\.", text[at:])
            at += joined_label.end() if joined_label else 0
            excerpt = row.span(at, found.end())
            if not re.fullmatch(r"\d+\.\d\d", excerpt.text) and not re.match(r",\d", text[found.end() :]):
                labels = _labels_of(excerpt, text[start:at], document, terms, must_adjoin=True)
                identifiers += [Candidate(excerpt.text, excerpt, labels)] if labels else []
            start = found.end()
    return identifiers


def find_matches(document: PrintedDocument, pattern: str, terms: Sequence[Term]) -> list[Candidate]:
    """Text of a known form, such as telephone numbers."""
    matches = []
    for row in document.rows:
        start = 0
        for found in re.finditer(pattern, _masked(row.text)):
            excerpt = row.span(*found.span())
            labels = _labels_of(excerpt, row.text[start : found.start()], document, terms)
            matches.append(Candidate(excerpt.text, excerpt, labels))
            start = found.end()
    return matches


def find_entries(document: PrintedDocument, term: Term) -> list[Candidate]:
    """What a form has after or under a term's label. A blank entry has the value None."""
    entries = []
    for row in document.rows:
        for found in re.finditer(r"([^\t:：]+?) ?(?:([:：])|(?=\t)|$)", row.text):
            label, has_colon = found[1].strip(), bool(found[2])
            if is_label(label, term):
                worth = LABEL if has_colon else LOOSE_LABEL
            elif has_colon and label_in(" ".join(label.split()[-4:]), [term]):
                worth = _END_OF_LABEL if label_in(label, [term], at_end=True) else WEAK_LABEL
            else:
                entries += [] if has_colon else _number_after_label(found, row, term)
                continue
            place = row.span(*found.span())
            entry = _entry_after(found.end(), row) or _entry_under(place, document)
            if entry or has_colon:
                entries.append(Candidate(entry and entry.text, entry or place, {term.name: worth}))
    return entries


def _number_after_label(cell: re.Match[str], row: PrintedRow, term: Term) -> list[Candidate]:
    """Such as "Policy No. 77-A", which needs no colon."""
    found = re.fullmatch(r"(\D+[ #])(\S*\d\S*)", cell[1])
    if not found or not is_label(found[1], term):
        return []
    excerpt = row.span(cell.start() + found.start(2), cell.start() + found.end(2))
    return [Candidate(excerpt.text, excerpt, {term.name: LOOSE_LABEL})]


def _entry_after(start: int, row: PrintedRow) -> Excerpt | None:
    """The rest of the cell, or the next one, up to another label."""
    found = re.compile(r"[\s_.]*([^\t]*?)[ _]*(?:\t|$|(?:[^\W\d][\w.]*)[:：](?!//))").match(row.text, start)
    is_label_itself = found and found[0].rstrip().endswith((":", "：")) and "\t" in found[0]
    if not found or is_label_itself or not any(map(str.isalnum, found[1])):
        return None
    return row.span(*found.span(1))


def _entry_under(label: Excerpt, document: PrintedDocument) -> Excerpt | None:
    cell = document.below(label)
    return cell if cell and not re.search(r"[^\W\d]\W?[:：]", cell.text) else None


def _labels_of(
    value: Excerpt, before: str, document: PrintedDocument, terms: Sequence[Term], must_adjoin: bool = False
) -> dict[str, float]:
    """From the words before a value or, where they name nothing, from the cell over it."""
    cells = [cell for cell in before.split("\t") if fold(cell)]
    words = fold(cells[-1]).split()[-_MAX_LABEL_WORDS:] if cells else []
    label = label_in(" ".join(words), terms, at_end=must_adjoin)
    if label:
        return {label.term: label.worth}
    in_cell = fold(before.rpartition("\t")[2])
    is_numbered = is_label(in_cell, known_terms()["number"])  # as in "# 42" under "Invoice"
    starts_cell = not in_cell and not before.rstrip().endswith(":")
    cell = next(each for each in value.row.cells if value.words[0] in each.words)
    heading = document.above(cell if is_numbered else value) if starts_cell or is_numbered else None
    if heading and not any(map(str.isdigit, heading.text)):
        label = label_in(_words_over(heading, value), terms, at_end=must_adjoin)
    return {label.term: label.worth - 0.5} if label else {}


def _words_over(heading: Excerpt, value: Excerpt) -> str:
    """A reader may take several headings for one line."""
    if len(heading.words) <= 3:
        return heading.text
    box = value.box
    reach = box.height
    return " ".join(w.text for w in heading.words if w.box.right > box.left - reach and w.box.left < box.right + reach)


def _numbers_in(row: PrintedRow, conventions: Conventions) -> Iterator[tuple[Number, bool]]:
    """Each with whether it looks like money."""
    text = PERCENTAGE.sub(_blank, _masked(row.text))
    text = re.sub(r"O(?=[.,]\d\d)|(?<=\d[.,])O(?=[\dO])|(?<=\d[.,][\dO])O", "0", text)
    if conventions.decimal_mark:  # a faint decimal mark is read as a space
        text = re.sub(r"(?:^|(?<=\t))(\d{1,3}) (\d\d)(?=\t|$)", rf"\1{conventions.decimal_mark}\2", text)
    for number in find_numbers(text):
        before, after = text[: number.start], text[number.end :]
        sign_before, sign_after = _signs_beside()
        follows_sign = bool(sign_before.search(before[-8:]))
        has_sign = follows_sign or bool(sign_after.match(after))
        is_measure = bool(_UNIT.match(after)) and not number.has_cents
        ends_code = re.search(r"(?:[A-Za-z#/]|\w-)$", before[-2:]) and not follows_sign
        begins_code = re.match(r"[A-Za-z]|[-/]\w", after) and not (has_sign or is_measure)
        if len(number.digits) > _MAX_NUMBER_LENGTH or ((ends_code or begins_code) and not number.has_cents):
            continue
        is_grouped = conventions.decimal_mark is None and not number.digits.isdigit()
        yield number, not is_measure and (number.has_cents or has_sign or is_grouped or after[:2] in (".-", ",-"))


@cache
def _signs_beside() -> tuple[re.Pattern[str], re.Pattern[str]]:
    """A currency's sign at the end of a text, and at its start."""
    return re.compile(rf"(?:{sign_pattern()})[.:]?[ \t]?-?$"), re.compile(rf" ?(?:{sign_pattern()})")


def _masked(text: str) -> str:
    """With dates and times blanked out."""
    return TIME.sub(_blank, without_dates(text))


def _blank(found: re.Match[str]) -> str:
    return "\0" * len(found[0])


def _without_signs(text: str) -> str:
    return re.sub(sign_pattern(), " ", text)
