"""What a document's print says for each field, before the model is asked."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from itertools import combinations, groupby
from typing import Any

from vlm_pipeline.tasks.extract import candidates
from vlm_pipeline.tasks.extract.arithmetic import Equation, Proofs, prove, shares_of
from vlm_pipeline.tasks.extract.candidates import PERCENTAGE, PRICE, TIME, WEAK_LABEL, Candidate
from vlm_pipeline.tasks.extract.conventions import Conventions
from vlm_pipeline.tasks.extract.document import Excerpt, PrintedDocument, squeezed
from vlm_pipeline.tasks.extract.findings import FieldValue
from vlm_pipeline.tasks.extract.names import find_issuers
from vlm_pipeline.tasks.extract.terms import Term, fold, is_label, known_checks, known_terms, label_in
from vlm_pipeline.tasks.extract.values import DateOrder

# Evidence beside that of labels, on the same scale.
_BORNE_OUT, _REPEATED, _SUPERSEDED, _WITH_TIME, _UNLABELLED = 3.0, 1.0, -5.0, 1.0, 0.5
_TABLE_ROWS = 3  # between a line and the heading of its table
_FORM_LABELS = 6
_MAX_RATES = 8
DOCUMENT_WORDS = 10  # fewer are a sign or a label in a scene


@dataclass(frozen=True)
class Option:
    """A value that a field may have."""

    candidate: Candidate  # the best of the places where it is printed
    score: float
    is_proved: bool = False  # by the document's arithmetic

    @property
    def value(self) -> Any:
        return self.candidate.value


class Evidence:
    """`terms` and `checks` are the schema's own, which come before the known ones."""

    def __init__(
        self, document: PrintedDocument, terms: Sequence[Term], checks: Sequence[Equation], date_order: DateOrder | None
    ) -> None:
        self.document = document
        self.conventions = Conventions(document.text, date_order)
        own = {term.name: term for term in terms}
        self._terms = [*own.values(), *(term for name, term in known_terms().items() if name not in own)]
        self._own_terms = terms
        self._checks = [*checks, *map(Equation.parse, known_checks())]
        self._options: dict[Term, list[Option]] = {}

    @property
    def is_document(self) -> bool:
        return len(self.document.text.split()) >= DOCUMENT_WORDS

    @cached_property
    def is_form(self) -> bool:
        """Whether the document labels its entries, so that one without a label is suspect."""
        return len(re.findall(r"[^\W\d]\.? ?[:：]", self.document.text)) >= _FORM_LABELS

    @cached_property
    def amounts(self) -> list[Candidate]:
        amounts = candidates.find_amounts(self.document, self._terms_of("amount"), self.conventions)
        for term in self._terms:
            for amount in _shares_in_tables(amounts, term, self.document) if term.is_share else ():
                amount.labels.clear()
                amount.labels[term.name] = WEAK_LABEL
        return amounts

    @cached_property
    def dates(self) -> list[Candidate]:
        return candidates.find_printed_dates(self.document, self._terms_of("date"), self.conventions)

    @cached_property
    def identifiers(self) -> list[Candidate]:
        return candidates.find_identifiers(self.document, self._terms_of("identifier"))

    @cached_property
    def proofs(self) -> Proofs:
        return prove(self.amounts, self._checks)

    def options(self, term: Term) -> list[Option]:
        """The values that have some evidence, best first."""
        if term not in self._options:
            found = self._amounts(term) if term.kind == "amount" else self._others(term)
            self._options[term] = sorted((each for each in found if each.score > 0), key=lambda each: -each.score)
        return self._options[term]

    def is_firm(self, option: Option, term: Term) -> bool:
        """Whether more speaks for an option than a label that other values share."""
        return option.score > WEAK_LABEL or option.candidate.labels.get(term.name, 0) > WEAK_LABEL

    def is_largest(self, option: Option) -> bool:
        return all(abs(each.value) <= abs(option.value) for each in self.amounts if each.is_money)

    def absence(self) -> FieldValue:
        """The finding for a field that no label names."""
        if self.document.is_partly_unread:
            return FieldValue(None, doubt="It was not found, but some of the print could not be read.")
        figures = [*(each for each in self.amounts if each.is_money), *self.dates]
        has_known_words = any(worth > WEAK_LABEL for each in figures for worth in each.labels.values())
        if self.is_document and figures and not has_known_words:
            return FieldValue(None, doubt="It was not found, but the document's labels may be in an unknown language.")
        return FieldValue(None)

    def owner_of(self, candidate: Candidate, term: Term) -> str | None:
        """What a value is labelled as, if that is something other than `term`."""
        words = set(candidate.excerpt.words)
        labelled = [each for each in self.identifiers if words == set(each.excerpt.words)]
        if term.kind == "text":
            labelled += [each for each in (*self.amounts, *self.dates) if words == set(each.excerpt.words)]
            for other in self._own_terms:
                entries = self.options(other) if other.kind == "text" and other.name != term.name else []
                labelled += [each.candidate for each in entries if words == set(each.candidate.excerpt.words)]
        owners = (name for each in (candidate, *labelled) for name, worth in each.labels.items() if worth > WEAK_LABEL)
        return next((name.replace("_", " ") for name in owners if name != term.name), None)

    def _terms_of(self, kind: str) -> list[Term]:
        return [term for term in self._terms if term.kind == kind]

    def _amounts(self, term: Term) -> list[Option]:
        places = defaultdict(list)
        for amount in self.amounts:
            places[abs(amount.value)].append(amount)
        options = []
        largest = max((abs(each.value) for each in self.amounts if each.is_money or each.labels), default=0)
        for value, printed in places.items():
            best = max(reversed(printed), key=lambda each: (_worth(each, term), each.is_money))
            score, key = _worth(best, term), (term.name, value)
            is_proved = key in self.proofs.borne_out
            if term.is_share and score:
                is_proved = value in self._shares or (is_proved and score > WEAK_LABEL)
                is_too_large = 2 * value > largest and len(places) > 1
                if is_too_large or not (is_proved or score > WEAK_LABEL or best.named_in_row == term.name):
                    continue
            score += _BORNE_OUT * is_proved + _REPEATED * (key in self.proofs.repeated)
            if key in self.proofs.superseded:
                score, is_proved = max(score + _SUPERSEDED, _UNLABELLED), False
            if not value and best.named_in_row != term.name:  # it is an empty column, or what is left to pay
                score, is_proved = min(score, _UNLABELLED), False
            if term.name not in known_terms() and best.number and not best.is_money:  # it may be a measure
                value, doubt = candidates.read_amount(best.number, self.conventions, is_money=False)
                best = replace(best, value=value, doubt=doubt)
            options.append(Option(best, score, is_proved))
        firm = [each for each in options if each.candidate.labels.get(term.name, 0) > WEAK_LABEL]
        if len(firm) == 1 and (term.name, abs(firm[0].value)) in self.proofs.repeated:  # it is also what was paid
            options[options.index(firm[0])] = replace(firm[0], is_proved=True)
        return self._with_sum(term, options) if term.is_share else options

    def _with_sum(self, term: Term, options: list[Option]) -> list[Option]:
        """A tax at several rates is their sum, which the document may or may not print."""
        proved = {each.value for each in options if each.is_proved}
        parts = [each for each in self.amounts if term.name in each.labels and abs(each.value) in proved]
        for one, other in combinations(parts[:_MAX_RATES], 2):
            total = abs(one.value) + abs(other.value)
            have_rates = all(_rates_in(each.row.text) for each in (one, other))
            # Two taxes may be equal, but more often one tax is printed twice.
            are_named = min(one.labels[term.name], other.labels[term.name]) > WEAK_LABEL
            are_two = have_rates and _label_words(one, term) != _label_words(other, term)
            is_added = (term.name, total) in self.proofs.added_up
            if one.row is other.row or (one.value == other.value and not (are_named and (are_two or is_added))):
                continue
            best = max(each.score for each in options) + _BORNE_OUT
            printed = next((each for each in options if each.value == total and each.score), None)
            if printed:
                return [replace(each, score=best, is_proved=True) if each is printed else each for each in options]
            is_proved = is_added or (have_rates and len(proved) <= 2)
            doubt = "" if is_proved else "It is the sum of two lines, which the document does not print."
            summed = Candidate(total, Excerpt.joined([one.excerpt, other.excerpt], " + "), one.labels, doubt)
            return [*options, Option(summed, best, is_proved)]
        return options

    @cached_property
    def _shares(self) -> set[Decimal]:
        return shares_of(self.amounts, _rates_in(self.document.text)[:_MAX_RATES])

    def _others(self, term: Term) -> list[Option]:
        options: dict[object, Option] = {}
        for candidate in self._candidates(term):
            score = _worth(candidate, term)
            if term.unlabelled and term.kind != "name" and not candidate.labels:
                score = _UNLABELLED
            if term.unlabelled and term.kind == "date" and score and TIME.search(candidate.row.text):
                score += _WITH_TIME
            key = squeezed(candidate.value) if isinstance(candidate.value, str) else candidate.value
            if key not in options or score > options[key].score:
                options[key] = Option(candidate, score)
        return list(options.values())

    def _candidates(self, term: Term) -> list[Candidate]:
        if term.kind == "date":
            return self.dates
        if term.kind == "identifier":
            return self.identifiers
        if term.kind == "name" and term.unlabelled:
            return [*find_issuers(self.document, term), *candidates.find_entries(self.document, term)]
        if term.pattern:
            rivals = [each for each in self._terms if each.pattern == term.pattern or each.kind == "identifier"]
            return candidates.find_matches(self.document, term.pattern, rivals)
        return candidates.find_entries(self.document, term)


def _shares_in_tables(amounts: Sequence[Candidate], term: Term, document: PrintedDocument) -> Iterator[Candidate]:
    """A line in a table of taxes has a rate, what is taxed and the tax. Its headings are often run together."""
    for row, group in groupby(amounts, key=lambda each: each.row):
        rates, in_row = _rates_in(row.text), list(group)
        heading_rows = document.rows[max(row.index - _TABLE_ROWS, 0) : row.index] if rates and len(in_row) > 1 else []
        if any(label_in(each.text, [term]) and not PRICE.search(each.text) for each in heading_rows):
            shares = (each for each in in_row if each.is_money and not each.named_in_row)
            yield from (each for each in shares if each.value in shares_of(in_row, rates))


def _label_words(amount: Candidate, term: Term) -> set[str]:
    return {word for word in fold(amount.row.text).split() if is_label(word, term)}


def _rates_in(text: str) -> list[Decimal]:
    return list(dict.fromkeys(Decimal(rate.replace(",", ".")) for rate in PERCENTAGE.findall(text)))


def _worth(candidate: Candidate, term: Term) -> float:
    borrowed = (min(worth, candidate.labels.get(name, 0)) for name, worth in term.stand_ins.items())
    return max(candidate.labels.get(term.name, 0), *borrowed, 0)
