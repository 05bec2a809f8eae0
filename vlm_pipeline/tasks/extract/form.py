"""Fills a schema's fields: printed ones from the print, checked by the model, and judged ones from the model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

from vlm_pipeline.answers import FieldSource
from vlm_pipeline.errors import InputError
from vlm_pipeline.tasks.extract.arithmetic import Equation
from vlm_pipeline.tasks.extract.choosing import Witness, choose_value
from vlm_pipeline.tasks.extract.conventions import NO_CURRENCY
from vlm_pipeline.tasks.extract.document import Excerpt, PrintedDocument, squeezed
from vlm_pipeline.tasks.extract.evidence import Evidence
from vlm_pipeline.tasks.extract.fields import Field, fields_of
from vlm_pipeline.tasks.extract.findings import FieldValue
from vlm_pipeline.tasks.extract.items import LineItem, find_items
from vlm_pipeline.tasks.extract.questions import Questioner, fits
from vlm_pipeline.tasks.extract.terms import column_named, known_terms
from vlm_pipeline.tasks.extract.values import DateOrder

UNCHECKED = "It was not checked against the print, because the text reader is missing."
UNREADABLE = "It was not checked against the print, which is in a script that the text reader lacks."
NOT_PRINTED = "The model gave this, but it is not in the print."


class Form:
    """A schema's fields, and what it says of them beyond their types. A schema that is no plain object has none."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        import jsonschema  # slow to import

        is_sound = jsonschema.Draft202012Validator(jsonschema.Draft202012Validator.META_SCHEMA).is_valid(schema)
        self.fields = fields_of(schema, schema) if is_sound else []
        self.leaves = [leaf for field in self.fields for leaf in field.leaves()]
        self.terms = [leaf.term for leaf in self.leaves if leaf.term]
        self.title = str(schema.get("title") or "document of this kind").lower()
        self._checks = [Equation.parse(each) for each in _listed(schema, "x-checks")] if self.fields else []
        self._needs = _listed(schema, "x-needs") if self.fields else []
        self._by_path = {leaf.path: leaf for leaf in self.leaves}
        named = [name for check in self._checks for name in check.names]
        for name in (*named, *self._needs):
            if name not in self._by_path or self._by_path[name].term is None:
                raise InputError(f"x-checks or x-needs names {name!r}, which is no printed field of the schema.")

    @property
    def may_be_printed(self) -> bool:
        return any(leaf.is_printed is not False for leaf in self.leaves)

    def evidence_in(self, document: PrintedDocument, date_order: DateOrder | None) -> Evidence:
        names = {path: leaf.term.name for path, leaf in self._by_path.items() if leaf.term}
        return Evidence(document, self.terms, [check.renamed(names) for check in self._checks], date_order)

    def mismatch(self, evidence: Evidence) -> str | None:
        """Why a file is not the kind of document that the schema describes."""
        document = evidence.document
        if document.is_partly_unread:
            return None
        if not document.rows and (self._needs or all(leaf.is_printed for leaf in self.leaves)):
            return "it has no print"
        lacking = self._lacking(evidence)
        if lacking and sum(each.is_money for each in evidence.amounts) < 2:
            return f"it states no {lacking[0].words}"
        return None

    def fill(self, field: Field, evidence: Evidence, model: Questioner) -> FieldValue:
        """The value of a field that has no members. It fits the schema, or is None for a field that is left out."""
        found = self.printed(field, evidence, model)
        if found and found.value is None and (field.is_nullable or not field.is_required):
            return found
        if found and found.value is not None and fits(field, found.value):
            return found
        guess = model.value(field)
        if found and found.source:
            return replace(guess, doubt=f"The print has {found.source['text']!r}, which the schema does not allow.")
        if found:
            return replace(guess, doubt="It is not on the page, but the schema allows no null, so this is a guess.")
        return self.unsupported(field, guess, evidence)

    def printed(self, field: Field, evidence: Evidence, model: Witness) -> FieldValue | None:
        """What the print says of a field. None leaves it to the model."""
        term, document = field.term, evidence.document
        if term is None:
            return None
        if document.is_partly_unread and term.kind == "items" and field.is_nullable and not document.rows:
            return FieldValue(None, doubt="Items are only taken from print that can be read, and this could not.")
        if not document.rows:
            return FieldValue(None) if field.is_printed and not document.is_partly_unread else None
        if term.kind == "currency":
            return _currency(evidence)
        if term.kind == "items":
            return _items(field, evidence)
        return choose_value(field, term, evidence, model)

    def unsupported(self, field: Field, guess: FieldValue, evidence: Evidence) -> FieldValue:
        """The model's own value, with a doubt if it should have been printed."""
        document = evidence.document
        if field.is_printed is False or field.is_count:
            return guess
        if document.is_partly_unread:
            reason = UNCHECKED if document.lacks_reader else UNREADABLE
            return replace(guess, doubt=f"{guess.doubt} {reason}".strip())
        if guess.value is None or not (field.is_printed or evidence.is_document):
            return guess
        if isinstance(guess.value, list | dict):
            letters = squeezed(document.text)
            strays = [each for each in _scalars(guess.value) if squeezed(each) not in letters]
            return replace(guess, doubt=f"{strays[0]!r} is not in the print." if strays else guess.doubt)
        return replace(guess, doubt=guess.doubt or NOT_PRINTED)

    def checked(self, found: dict[Field, FieldValue], evidence: Evidence) -> dict[Field, FieldValue]:
        """With the doubts that concern several fields."""
        doubts: dict[str, str] = {}
        numbers = {
            field.path: Decimal(str(each.value))
            for field, each in found.items()
            if field.kind in ("number", "integer") and each.value is not None
        }
        for check in self._checks:
            if check.is_broken_by(numbers):
                doubts |= dict.fromkeys(check.names, f"The figures fail the check {check.text}.")
        lacking = [] if evidence.document.is_partly_unread else self._lacking(evidence)
        if lacking:
            reason = f"No label names a {lacking[0].words}, so this may be no {self.title}."
            doubts |= {field.path: reason for field, each in found.items() if each.value is not None}
        return {field: replace(each, doubt=each.doubt or doubts.get(field.path, "")) for field, each in found.items()}

    def _lacking(self, evidence: Evidence) -> list[Field]:
        needed = [self._by_path[name] for name in self._needs]
        return [field for field in needed if field.term and not evidence.options(field.term)]


def _listed(schema: Mapping[str, Any], keyword: str) -> list[str]:
    entries = schema.get(keyword, [])
    if not isinstance(entries, list) or not all(isinstance(each, str) for each in entries):
        raise InputError(f"The schema's {keyword} must be a list of strings.")
    return entries


def _scalars(value: Any) -> Iterator[str]:
    if isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _scalars(each)
    elif value is not None and not isinstance(value, bool):
        yield str(value).removesuffix(".0")


def _currency(evidence: Evidence) -> FieldValue:
    currency = evidence.conventions.currency
    if currency is None:
        return FieldValue(None, doubt=NO_CURRENCY)
    cells = [cell for cell in evidence.document.cells() if currency.sign and currency.is_in(cell.text)]
    excerpt = next((cell for cell in reversed(cells) if any(map(str.isdigit, cell.text))), cells[0] if cells else None)
    if excerpt is None:
        return FieldValue(currency.code, doubt=currency.doubt)
    return FieldValue(currency.code, excerpt.source(), currency.doubt, excerpt.confidence)


def _items(field: Field, evidence: Evidence) -> FieldValue | None:
    columns = {each.name: column_named(replace(each, parents=()).words) for each in field.columns}
    if list(columns.values()).count("amount") > 1:  # beside a line's total, its price is that of one unit
        columns = {name: "unit_price" if name.lower() in ("price", "cost") else each for name, each in columns.items()}
    if field.kind != "list" and not any(columns.values()):
        return None
    items, adds_up = find_items(evidence.document, evidence.amounts, _sums_of_items(evidence))
    if not items:
        return None if field.kind == "list" else FieldValue(None, doubt="No table of items was found.")
    doubt = "" if adds_up else f"The items add up to {sum(each.amount for each in items)}, which is no printed total."
    value: list[Any] = [each.description or "" for each in items]
    if field.kind != "list":
        value = [{each.name: _cell(item, each, columns[each.name]) for each in field.columns} for item in items]
    source: FieldSource = Excerpt.joined([each.excerpt for each in items], "\n").source()
    source["parts"] = [each.excerpt.source() for each in items]
    return FieldValue(value, source, doubt, min(each.excerpt.confidence for each in items))


def _cell(item: LineItem, column: Field, name: str | None) -> Any:
    value = getattr(item, name) if name else None
    if value is None and not column.is_nullable:  # a line with no quantity is one of a thing
        quantity = item.quantity or Decimal(1)
        value = {"quantity": quantity, "unit_price": round(item.amount / quantity, 4), "description": ""}.get(
            name or ""
        )
    if isinstance(value, Decimal):
        return str(value) if column.kind == "text" else column.typed(value)
    return value


def _sums_of_items(evidence: Evidence) -> Sequence[Decimal]:
    """A subtotal, a total, or the total without its tax."""
    subtotals, totals, taxes = (
        [each.value for each in evidence.options(term) if evidence.is_firm(each, term)]
        for term in map(known_terms().__getitem__, ("subtotal", "total", "tax"))
    )
    return [*subtotals, *totals, *(total - tax for total in totals[:1] for tax in taxes[:1])]
