"""Chooses a field's value among what is printed, from the evidence and the model's answer together."""

import re
from collections.abc import Sequence
from datetime import date
from decimal import Decimal
from typing import Any, Protocol

from rapidfuzz import fuzz

from vlm_pipeline.tasks.extract.candidates import WEAK_LABEL, Candidate
from vlm_pipeline.tasks.extract.document import Excerpt, squeezed
from vlm_pipeline.tasks.extract.evidence import Evidence, Option
from vlm_pipeline.tasks.extract.fields import Field
from vlm_pipeline.tasks.extract.findings import FieldValue, Said
from vlm_pipeline.tasks.extract.names import has_company_form, is_legal_name_of
from vlm_pipeline.tasks.extract.terms import LABEL, LOOSE_LABEL, Term
from vlm_pipeline.tasks.extract.values import find_dates, pick_number

_VOTE = 1.4  # the model's answer, on the scale of labels: more than a shared label is worth, and less than a loose one
_NAME_VOTE = 2.4  # layout says less of a name than labels say of a value
_NAME_MARGIN = 0.5
_SAME_TEXT, _PRINTED_TEXT = 85, 75  # likeness, up to 100
_SURE_READER, _SURE_MODEL = 0.9, 0.8
_MAX_CHOICES = 5
_NO_LABEL = "It is printed, but no label says that it is this field."


class Witness(Protocol):
    """Who else has looked at the page."""

    def say(self, field: Field) -> Said: ...

    def choose(self, field: Field, texts: Sequence[str], passage: str) -> str: ...


def choose_value(field: Field, term: Term, evidence: Evidence, model: Witness) -> FieldValue | None:
    """The printed value, or one of None if the document states none. None if the print cannot settle the field."""
    options = evidence.options(term)
    if options:
        return _among(options, field, term, evidence, model)
    has_form = term.kind == "text" and bool(term.pattern)
    if field.known_term and field.is_printed and (has_form or not term.unlabelled) and field.is_nullable:
        return evidence.absence()
    return None if field.is_count else _unlabelled(field, term, evidence, model.say(field))


def _among(options: list[Option], field: Field, term: Term, evidence: Evidence, model: Witness) -> FieldValue | None:
    said = model.say(field)
    is_company = term.kind == "name" and bool(term.pattern)
    agreeing = [each for each in options if _agrees(said.text, each.candidate, term)]
    if is_company:  # The model names a brand, and the books want its company.
        brands = [each.candidate for each in agreeing]
        agreeing += [each for each in options if any(is_legal_name_of(each.candidate, b, term) for b in brands)]
    vote = _NAME_VOTE if is_company else _VOTE
    best = max(options, key=lambda each: each.score + vote * (each in agreeing))
    if best not in agreeing and best.score <= WEAK_LABEL and not field.known_term:
        return _unlabelled(field, term, evidence, said)
    if best.value is None:
        return FieldValue(None)
    candidate = best.candidate
    rivals = [each for each in options if each is not best and not _is_same_name(each, best, term)]
    doubt = _failed_check(best, term, evidence) if term.kind == "amount" else ""
    if best in agreeing:
        if term.kind == "name" or (term.kind == "text" and not term.pattern):
            candidate = _as_far_as_said(candidate, said, evidence)
        unsaid = [each for each in rivals if each not in agreeing]
        doubt = doubt or _contest(best, unsaid, term, evidence) or _misspelling(candidate.excerpt, said, term)
    elif not best.is_proved or any(each.score >= (LABEL if each in agreeing else best.score) for each in rivals):
        doubt = doubt or _disagreement(best, rivals, said, field, term, evidence, model)
    return _found(field, candidate, doubt)


def _contest(best: Option, rivals: list[Option], term: Term, evidence: Evidence) -> str:
    """Why a value is in doubt although the model gave it. Its vote settles a tie only between labelled values."""
    if term.kind == "amount" and best.score <= WEAK_LABEL and not evidence.is_largest(best):
        return _NO_LABEL
    if not rivals or (term.pattern and term.kind == "text" and rivals[0].score <= best.score):
        return ""
    rival = rivals[0]
    if term.kind == "name":
        is_other_company = bool(term.pattern) and has_company_form(rival.candidate, term)
        is_contested = rival.score >= (min(best.score, LABEL) if is_other_company else best.score + _NAME_MARGIN)
    else:
        is_contested = rival.score > best.score or (rival.score == best.score and best.score < LOOSE_LABEL)
    return f"It could also be {rival.candidate.excerpt.text}." if is_contested else ""


def _disagreement(
    best: Option,
    rivals: list[Option],
    said: Said,
    field: Field,
    term: Term,
    evidence: Evidence,
    model: Witness,
) -> str:
    """The model's first answer is another. Clear evidence stands if the model takes its side on seeing the print."""
    doubt = f"The model read {said.text[:60]!r}." if said.text else "The model did not find it."
    excerpt = best.candidate.excerpt
    least = LABEL if term.kind == "name" else LOOSE_LABEL if rivals or term.kind != "date" else 0
    if any(each.score >= best.score for each in rivals) or best.score < least or excerpt.confidence < _SURE_READER:
        return doubt
    other = _printed_candidate(said.text, term, evidence)
    is_unrivalled = all(each.score <= WEAK_LABEL for each in rivals)
    if other and best.score > LOOSE_LABEL and is_unrivalled and evidence.owner_of(other, term):
        return ""  # The document itself calls the model's value something else.
    others = [
        each.excerpt for each in (other, *(rival.candidate for rival in rivals)) if each and each.value is not None
    ]
    others = others[: _MAX_CHOICES - 1]
    texts = list(dict.fromkeys(each.text for each in (excerpt, *others)))
    if len(texts) == 1:  # what the model said is nowhere on the page
        return ""
    rows = sorted({each.row for each in (excerpt, *others)}, key=lambda row: row.index)
    passage = "\n".join(row.text.replace("\t", " ")[:200] for row in rows)
    return "" if model.choose(field, texts, passage) == excerpt.text else doubt


def _unlabelled(field: Field, term: Term, evidence: Evidence, said: Said) -> FieldValue | None:
    """No label leads to a value, so only the model's answer can."""
    candidate = _printed_candidate(said.text, term, evidence)
    if candidate is None:
        # A name may be a logo, which only the model can read.
        may_be_missed = term.unlabelled and said.text and (term.kind == "name" or evidence.document.may_hold(said.text))
        return evidence.absence() if field.is_printed and not may_be_missed else None
    other = evidence.owner_of(candidate, term)
    if other:
        doubt = f"No label names it. The model gave {candidate.excerpt.text}, which is labelled as the {other}."
        return FieldValue(None, doubt=doubt) if field.is_nullable else _found(field, candidate, doubt)
    doubt = _misspelling(candidate.excerpt, said, term)
    is_unsure = (said.confidence or 0) < _SURE_MODEL and term.kind != "text" and evidence.is_document
    if field.known_term or is_unsure or (field.is_nullable and evidence.is_document) or evidence.is_form:
        doubt = _NO_LABEL
    return _found(field, candidate, doubt)


def _found(field: Field, candidate: Candidate, doubt: str) -> FieldValue:
    value: Any = candidate.value
    if field.kind == "text" and not isinstance(value, str):
        return FieldValue(candidate.excerpt.text, candidate.excerpt.source(), doubt, candidate.excerpt.confidence)
    if isinstance(value, date):
        value = value.isoformat()
    elif isinstance(value, Decimal):
        value = field.typed(value)
    elif field.kind == "integer":
        value = int(value) if value.isdecimal() else None
    if value is None:
        doubt = f"{candidate.excerpt.text} is not a whole number."
    return FieldValue(value, candidate.excerpt.source(), doubt or candidate.doubt, candidate.excerpt.confidence)


def _agrees(text: str, candidate: Candidate, term: Term) -> bool:
    """Whether the model's words mean this candidate, though it may have cut a number short or misread a letter."""
    if term.kind == "amount":
        number = pick_number(text)
        if number is None:
            return False
        is_cut_short = candidate.excerpt.text.startswith((f"{number.digits}.", f"{number.digits},"))
        return is_cut_short or abs(candidate.value) in {abs(number.value(mark)) for mark in (".", ",")}
    if term.kind == "date":
        return any(candidate.value in each.readings.values() for each in find_dates(text))
    said, printed = squeezed(text), squeezed(candidate.value or "")
    if term.kind == "identifier" or (term.pattern and term.kind == "text"):
        return bool(printed) and (printed == said or (len(printed) > 4 and printed in said))
    shorter = min(len(said), len(printed))
    return said == printed or (
        shorter >= 4 and fuzz.partial_ratio(said, printed) >= _SAME_TEXT and 4 * shorter >= len(printed)
    )


def _is_same_name(one: Option, other: Option, term: Term) -> bool:
    """A brand, and the company that is named after it."""
    return term.kind == "name" and bool(one.value) and _agrees(one.value, other.candidate, term)


def _failed_check(best: Option, term: Term, evidence: Evidence) -> str:
    failures = evidence.proofs.expected.get(term.name)
    if best.is_proved or not failures:
        return ""
    equation, expected = failures[0]
    terms = re.sub(r"\|\w+", "", equation.partition("=")[2].strip())
    return f"The figures do not add up: {terms} is {expected}."


def _as_far_as_said(candidate: Candidate, said: Said, evidence: Evidence) -> Candidate:
    """An entry may go on in the lines below, and then the model has read further than the label leads."""
    excerpt, likeness = evidence.document.find(said.text) or (candidate.excerpt, 0)
    goes_on = set(excerpt.words) > set(candidate.excerpt.words) and ":" not in excerpt.text
    return Candidate(excerpt.text, excerpt) if goes_on and likeness >= _SAME_TEXT else candidate


def _misspelling(excerpt: Excerpt, said: Said, term: Term) -> str:
    """The reader's letters count, but where it is unsure and the model has others, either may be right."""
    printed, spoken = squeezed(excerpt.text), squeezed(said.text)
    if term.kind in ("amount", "date") or excerpt.confidence >= _SURE_READER or printed in spoken or spoken in printed:
        return ""
    is_same_text = fuzz.ratio(printed, spoken) >= _PRINTED_TEXT
    return f"The print is unclear: the model read {said.text[:60]!r}." if is_same_text else ""


def _printed_candidate(text: str, term: Term, evidence: Evidence) -> Candidate | None:
    """Where the model's words stand on the page."""
    if term.kind in ("amount", "date"):
        printed = evidence.amounts if term.kind == "amount" else evidence.dates
        agreeing = [each for each in printed if _agrees(text, each, term)]
        return max(agreeing, key=lambda each: each.excerpt.text in text, default=None)
    excerpt, likeness = evidence.document.find(text) or (None, 0)
    return Candidate(excerpt.text.strip(",;"), excerpt) if excerpt and likeness >= _PRINTED_TEXT else None
