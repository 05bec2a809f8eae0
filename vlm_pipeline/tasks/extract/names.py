"""Who issued a document: the names in its head, with the evidence for each."""

import re
from statistics import median

from vlm_pipeline.tasks.extract.candidates import Candidate, find_entries
from vlm_pipeline.tasks.extract.document import Excerpt, PrintedDocument, squeezed
from vlm_pipeline.tasks.extract.terms import Term, fold, known_terms, label_in, without_label

HEAD_ROWS = 10
# What each is worth as evidence.
_COMPANY_FORM, _WELCOME, _WEB_ADDRESS, _FIRST, _LARGEST, _REPEATED, _IN_HEAD = 3.0, 2.0, 1.5, 1.0, 1.0, 0.5, 0.25
_LETTERHEAD_ROWS = 4
_CUSTOMER_LINES = 3
_REGISTRATION = re.compile(r"\s*[(\[][^()]*\d{3}[^()]*[)\]]?\s*$|\s+#?\d[\d-]{3,}\w?$")


def find_issuers(document: PrintedDocument, term: Term) -> list[Candidate]:
    """The worth of each under the term's name is all its evidence."""
    first_page = [row for row in document.rows if row.page == document.rows[0].page]
    customers = _customer_words(document)
    domains = [squeezed(each) for each in re.findall(r"(?i)(?:www\. ?|@|https?://)([\w-]{4,})\.", document.text)]
    usual_height = median(cell.box.height for row in first_page for cell in row.cells) if first_page else 0
    names: list[tuple[Excerpt, float]] = []
    head: list[Excerpt] = []
    for cell in (cell for row in first_page for cell in row.cells if id(cell.words[0]) not in customers):
        form, is_in_head = re.search(term.pattern, cell.text), cell.row.index < HEAD_ROWS
        greeted = without_label(cell.text, term)
        if form and len(cell.words) <= 10 and "%" not in cell.text:
            name = _whole_name(_part(cell, cell.text[: form.end()]), form.start(), document)
            names.append((name, _COMPANY_FORM if is_in_head else _COMPANY_FORM / 2))
        elif greeted is not None:
            name = _part(cell, greeted) if greeted else document.below(cell) or cell
            names.append((name, _WELCOME))
        elif is_in_head and _may_be_name(cell):
            name = _part(cell, _REGISTRATION.sub("", cell.text))
            under = document.below(cell) if name.text.endswith(("&", " AND", " and")) else None
            name = Excerpt.joined([name, under]) if under else name
            names.append((name, _IN_HEAD))
        else:
            continue
        head += [name] if is_in_head else []
    largest = max(head, key=lambda each: each.words[0].box.height, default=None)
    letters = squeezed(document.text)
    issuers = []
    for name, worth in names:
        key = squeezed(name.text)
        if len(key) < 2:
            continue
        worth += _FIRST * (name is head[0] if head else 0)
        worth += _LARGEST * (name is largest and name.box.height > 1.2 * usual_height)
        worth += _WEB_ADDRESS * any(len(key) >= 4 and (key.startswith(each) or key in each) for each in domains)
        worth += _REPEATED * (len(key) >= 5 and letters.count(key) > 1)
        issuers.append(Candidate(name.text, name, {term.name: worth}))
    return issuers


def is_legal_name_of(name: Candidate, brand: Candidate, term: Term) -> bool:
    """Whether a company's name stands in one letterhead with a brand."""
    is_near = abs(name.row.index - brand.row.index) <= _LETTERHEAD_ROWS
    is_in_column = name.excerpt.box.left < brand.excerpt.box.right and brand.excerpt.box.left < name.excerpt.box.right
    has_form, other_has_form = (bool(re.search(term.pattern, each.excerpt.text)) for each in (name, brand))
    return is_near and is_in_column and has_form and not other_has_form


def _may_be_name(cell: Excerpt) -> bool:
    """Not a heading, an address, or a label with its value."""
    text = _REGISTRATION.sub("", cell.text)
    letters, digits = sum(map(str.isalpha, text)), sum(map(str.isdigit, text))
    if letters < 2 or digits > 2 or len(cell.words) > 8 or re.search(r"[:@]|www|^\d+,? \w+ \w", text, re.IGNORECASE):
        return False
    return not label_in(text, [known_terms()["title"]])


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
        cell: Excerpt | None = entry.excerpt
        for _ in range(_CUSTOMER_LINES):
            words |= {id(word) for word in cell.words} if cell else set()
            cell = cell and document.below(cell)
    return words
