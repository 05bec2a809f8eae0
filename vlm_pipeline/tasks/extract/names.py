"""Who issued a document: the names in its head, with the evidence for each."""

import re
from statistics import median

from rapidfuzz import fuzz

from vlm_pipeline.tasks.extract.candidates import PRICE, Candidate, find_entries
from vlm_pipeline.tasks.extract.document import Excerpt, PrintedDocument, squeezed
from vlm_pipeline.tasks.extract.terms import Term, after_label, fold, is_column_heading, known_terms, label_in
from vlm_pipeline.tasks.extract.values import find_dates

# What each is worth as evidence.
_COMPANY_FORM = 3.0
_WELCOME = _WEB_ADDRESS = 2.0
_FIRST = _LARGEST = _OVER_ADDRESS = 1.0
_REPEATED, _IN_HEAD = 0.5, 0.25

_MAX_HEAD_ROWS, _LETTERHEAD_ROWS, _CUSTOMER_LINES = 12, 4, 3
_MAX_NAME_WORDS = 9
_REGISTRATION = re.compile(r"\s*[(\[][^()]*\d{3}[^()]*[)\]]?\s*$|\s+#?\d[\d-]{3,}\w?$")
_POSTCODE = re.compile(r"^\d{4,5}\b|\b[A-Z]{2,3},? \d{4,5}\b|\b[A-Z]{1,2}\d\w? \d[A-Z]{2}\b")


def find_issuers(document: PrintedDocument, term: Term) -> list[Candidate]:
    """The worth of each under the term's name is all its evidence."""
    cells = [cell for cell in document.cells() if cell.row.page == document.rows[0].page]
    customers, end_of_head = _customer_words(document), _end_of_head(document)
    names = []
    for cell in cells:
        found = None if id(cell.words[0]) in customers else _name_in(cell, cell.row.index < end_of_head, term, document)
        names += [found] if found and len(squeezed(found[0].text)) > 1 else []
    head = [name for name, _ in names if name.row.index < end_of_head]
    largest = max(head, key=lambda each: each.words[0].size, default=None)
    usual_size = median(cell.words[0].size for cell in cells)
    domains = [squeezed(each) for each in re.findall(r"(?i)(?:www\. ?|@|https?://)([\w-]{4,})\.", document.text)]
    letters = squeezed(document.text)
    issuers = []
    for name, worth in names:
        key, under = squeezed(name.text), document.below(name)
        worth += _FIRST * (name in head[:1])
        worth += _LARGEST * (name is largest and name.words[0].size > 1.2 * usual_size)
        worth += _OVER_ADDRESS * bool(under and _is_address(under.text) and not _is_address(name.text))
        worth += _WEB_ADDRESS * any(_is_named_in(key, domain) for domain in domains)
        worth += _REPEATED * (len(key) >= 5 and letters.count(key) > 1)
        issuers.append(Candidate(name.text, name, {term.name: worth}))
    return issuers


def has_company_form(name: Candidate, term: Term) -> bool:
    return bool(re.search(term.pattern, name.excerpt.text))


def is_legal_name_of(name: Candidate, brand: Candidate, term: Term) -> bool:
    """Whether a company's name stands in one letterhead with a brand."""
    is_near = abs(name.row.index - brand.row.index) <= _LETTERHEAD_ROWS
    is_in_column = name.excerpt.box.shares_columns(brand.excerpt.box)
    return is_near and is_in_column and has_company_form(name, term) and not has_company_form(brand, term)


def _name_in(cell: Excerpt, is_in_head: bool, term: Term, document: PrintedDocument) -> tuple[Excerpt, float] | None:
    greeted = after_label(cell.text, term)
    if greeted is not None:
        name = _part(cell, greeted) if greeted else document.below(cell)
        return (name, _WELCOME) if name and len(name.words) <= _MAX_NAME_WORDS else None
    form = re.search(term.pattern, cell.text)
    if (
        form
        and len(cell.text[: form.end()].split()) <= _MAX_NAME_WORDS
        and not re.search("%|:", cell.text[: form.end()])
    ):
        name = _whole_name(_part(cell, cell.text[: form.end()]), form.start(), document)
        return name, _COMPANY_FORM if is_in_head else _COMPANY_FORM / 2
    if not (is_in_head and _may_be_name(cell)):
        return None
    name = _part(cell, _REGISTRATION.sub("", cell.text))
    under = document.below(cell) if name.text.endswith(("&", " AND", " and")) else None
    return Excerpt.joined([name, under]) if under else name, _IN_HEAD


def _end_of_head(document: PrintedDocument) -> int:
    rows = document.rows[:_MAX_HEAD_ROWS]
    ends = (row for row in rows[2:] if is_column_heading(row.text) or PRICE.search(row.cells[-1].text[-6:]))
    return next((row.index for row in ends if not find_dates(row.text)), _MAX_HEAD_ROWS)


def _may_be_name(cell: Excerpt) -> bool:
    """Not a heading, an address, or a label with its value."""
    text = _REGISTRATION.sub("", cell.text)
    letters, digits = sum(map(str.isalpha, text)), sum(map(str.isdigit, text))
    if letters < 2 or digits > 3 or len(cell.words) > _MAX_NAME_WORDS or re.search(r"[:@]|www", text, re.IGNORECASE):
        return False
    return not (digits and _is_address(cell.text)) and not label_in(text, [known_terms()["heading"]])


def _is_address(text: str) -> bool:
    is_street = any(map(str.isdigit, text)) and label_in(text, [known_terms()["street"]])
    return bool(is_street or _POSTCODE.search(text))


def _is_named_in(name: str, domain: str) -> bool:
    shorter = min(len(name), len(domain))
    return shorter >= 4 and 2 * shorter >= len(domain) and fuzz.ratio(name[:shorter], domain[:shorter]) >= 85


def _whole_name(name: Excerpt, form_start: int, document: PrintedDocument) -> Excerpt:
    """A line with little before its company form goes on from the line above."""
    over = document.above(name)
    if over and _may_be_name(over) and (len(fold(name.text[:form_start]).replace(" ", "")) < 4 or over.text[-1] == "&"):
        return Excerpt.joined([over, name])
    return name


def _part(cell: Excerpt, text: str) -> Excerpt:
    text = text.strip(" *=-~,:!")
    start = cell.row.text.find(text, cell.row.text.find(cell.text))
    return cell.row.span(start, start + len(text)) if text else cell


def _customer_words(document: PrintedDocument) -> set[int]:
    """The words of the blocks that are headed as the customer's."""
    words = set()
    for entry in find_entries(document, known_terms()["customer"]):
        cell: Excerpt | None = next(each for each in entry.row.cells if entry.excerpt.words[0] in each.words)
        for _ in range(_CUSTOMER_LINES):
            words |= {id(word) for word in cell.words} if cell else set()
            cell = cell and document.below(cell)
    return words
