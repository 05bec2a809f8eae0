"""Asks the model for one field at a time. A small model answers such questions far better than it writes JSON."""

import json
import re
from collections.abc import Sequence
from concurrent.futures import CancelledError
from dataclasses import replace
from typing import Any

from vlm_pipeline.answers import Answer
from vlm_pipeline.decoders.asker import Asker, asking
from vlm_pipeline.errors import IncompleteAnswerError
from vlm_pipeline.messages import Message
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import DEFAULT_QUESTION
from vlm_pipeline.pool import Models
from vlm_pipeline.tasks.caption.sentences import sentences_in
from vlm_pipeline.tasks.caption.styles import STYLES
from vlm_pipeline.tasks.caption.writing import describe
from vlm_pipeline.tasks.extract.conventions import Conventions
from vlm_pipeline.tasks.extract.fields import Field
from vlm_pipeline.tasks.extract.findings import FieldValue, Said
from vlm_pipeline.tasks.extract.values import find_dates, pick_number

SHORT_ANSWER_TOKENS = 128

_DEFAULT_PROMPTS = {DEFAULT_QUESTION, *(style.prompt for style in STYLES.values())}
_NOTHING = re.compile(r"none|nothing|null|n/a|unknown|unanswerable|not (?:\w+ ){0,3}\w+|no (?:\w+ )?\w+", re.IGNORECASE)
_DAY_FIRST = "A date such as 01/02/2024 was read day first. For the other way, give [[date_order=month-first]]."


class Questioner:
    """The model, with one request's images. Each call raises `CancelledError` once the request is cancelled."""

    def __init__(self, asker: Asker, messages: Sequence[Message], options: GenerationOptions, models: Models) -> None:
        self.answers: list[Answer] = []  # all that the model has given
        self._asker, self._messages, self._options = asker, messages, options
        self._models = models
        self._plain = options.unconstrained()
        self._replies: dict[Field, Answer] = {}
        typed = messages[-1].parts[-1]
        is_own = isinstance(typed, str) and typed.strip() and typed not in _DEFAULT_PROMPTS
        self._context = f"{typed}\n" if is_own else ""

    def say(self, field: Field) -> Said:
        """The model's answer in its own words, which is empty if it found nothing."""
        answer = self._reply(field)
        text = answer.text.strip()
        if answer.finish_reason != "stop" and not (field.kind == "list" and answer.finish_reason == "repetition"):
            text = ""
        if field.kind != "list" and not field.style:  # a small model may go on with a remark, or read on
            text = re.split("\n" if field.words.endswith(("total", "amount", "price")) else r"\n[\n#]", text)[0]
        if not field.style and not field.choices:
            text = "" if field.is_nullable and _NOTHING.fullmatch(text.removesuffix(".")) else text.removesuffix(".")
        return Said(text, answer.confidence)

    def value(self, field: Field) -> FieldValue:
        """What the model alone makes of a field. It always fits the field's schema."""
        found = None if field.kind == "json" else self._read(field)
        if found and fits(field, found.value):
            return found
        if field.kind != "json" and not found and field.is_nullable:
            return FieldValue(None, confidence=self._reply(field).confidence)
        written = self._written(field)
        if field.kind != "json" and not found:  # the grammar made the model write something that it had not found
            return replace(
                written, confidence=0.0, doubt="The model gave nothing of the right form, so this is a guess."
            )
        return written

    def choose(self, field: Field, texts: Sequence[str], passage: str) -> str:
        """Which of some printed texts the model takes, when it is shown the rows that they stand in."""
        prompt = asking(self._messages, f"{passage}\n{self._context}{field.question()}")
        options = replace(self._plain, choices=tuple(texts), max_new_tokens=SHORT_ANSWER_TOKENS, answer_start="")
        return self._kept(self._asker.ask(prompt, options)).text

    def in_other_words(self, field: Field) -> FieldValue | None:
        """For alt text that came out the same as the caption."""
        options = replace(self._plain, max_new_tokens=min(self._plain.max_new_tokens, SHORT_ANSWER_TOKENS))
        answer = self._kept(describe("detailed", self._asker, self._messages, options, self._models, self._context))
        text = " ".join(sentences_in(answer.text)[:2])
        return FieldValue(text, confidence=answer.confidence) if text and fits(field, text) else None

    def _reply(self, field: Field) -> Answer:
        if field not in self._replies:
            is_limited = "max_new_tokens" in self._plain.changed()
            if field.style:
                answer = self._kept(
                    describe(field.style, self._asker, self._messages, self._plain, self._models, self._context)
                )
                if answer.finish_reason == "length" and is_limited:
                    raise _cut_off(field, answer)
                answer = replace(answer, finish_reason="stop")  # the style has kept only whole sentences
            else:
                limit = self._plain.max_new_tokens if is_limited or self._plain.enable_thinking else SHORT_ANSWER_TOKENS
                options = replace(self._plain, choices=tuple(field.choices), max_new_tokens=limit)
                answer = self._kept(self._asker.ask(self._prompt(field), options))
                if answer.finish_reason == "length" and is_limited and field.is_nullable:  # it would pass for absent
                    raise _cut_off(field, answer)
            self._replies[field] = answer
        return self._replies[field]

    def _read(self, field: Field) -> FieldValue | None:
        """The model's words as a value of the field's type."""
        text, confidence = self.say(field)
        if not text:
            return None
        conventions = Conventions(text, self._options.date_order)
        term_kind = field.term.kind if field.term else ""
        value: Any = text
        doubt = ""
        if field.choices:
            value = field.choices[text]
        elif field.kind == "list":
            value = self._listed(field, text)
        elif field.kind in ("number", "integer"):
            number = pick_number(text)
            if number is None:
                return None
            is_money = bool(conventions.currency or (field.known_term and term_kind == "amount"))
            mark, is_certain = conventions.mark_for(number, is_money)
            value = field.typed(number.value(mark))
            doubt = (
                "" if is_certain or not is_money else f"The mark in {number.digits} may set off thousands or decimals."
            )
        elif term_kind == "currency":
            currency = Conventions(f"{text} 1.00").currency
            value, doubt = (currency.code, currency.doubt) if currency else (None, "")
        elif term_kind == "date" or field.kind == "date":
            dates = find_dates(text)
            if field.kind == "text":
                value = text[dates[0].start : dates[0].end] if dates else text
            elif dates:
                value = dates[0].value(self._options.date_order).isoformat()
                doubt = _DAY_FIRST if dates[0].is_ambiguous and self._options.date_order is None else ""
            else:
                value = None
        return None if value is None else FieldValue(value, doubt=doubt, confidence=confidence)

    def _listed(self, field: Field, text: str) -> list[str]:
        entries = [each.strip(" -*•.").removeprefix("and ") for each in re.split(r",\s|[;\n]", text)]
        whole = entries if self._reply(field).finish_reason == "stop" else entries[:-1]
        return list(dict.fromkeys(filter(None, whole)))[: field.schema.get("maxItems")]

    def _written(self, field: Field) -> FieldValue:
        """Under the grammar, for this field alone."""
        options = replace(self._options, schema=_closed(_schema_of(field)))
        answer = self._kept(self._asker.ask(self._prompt(field), options))
        if answer.finish_reason != "stop":
            raise _cut_off(field, answer)
        return FieldValue(json.loads(answer.text)[field.name], confidence=answer.confidence)

    def _kept(self, answer: Answer) -> Answer:
        self.answers.append(answer)
        if answer.finish_reason == "cancelled":
            raise CancelledError
        return answer

    def _prompt(self, field: Field) -> list[Message]:
        return asking(self._messages, self._context + field.question())


def fits(field: Field, value: Any) -> bool:
    import jsonschema  # slow to import
    from referencing import Registry  # an empty one, or a $ref would be downloaded

    checker = jsonschema.Draft202012Validator(
        _schema_of(field), registry=Registry(), format_checker=jsonschema.FormatChecker()
    )
    return checker.is_valid({field.name: value})


def _schema_of(field: Field) -> dict[str, Any]:
    own = {"properties": {field.name: field.whole_schema}, "required": [field.name]}
    return {"type": "object", "$defs": field.root.get("$defs", {}), "additionalProperties": False, **own}


def _closed(schema: Any) -> Any:
    """With no keys allowed in an object beside those that it lists, unless it says so."""
    if isinstance(schema, list):
        return list(map(_closed, schema))
    if not isinstance(schema, dict) or "allOf" in schema:
        return schema
    closed = {key: each if key in ("const", "enum", "default") else _closed(each) for key, each in schema.items()}
    lists_its_keys = schema.get("type") == "object" and set(schema.get("required", ())) <= set(
        schema.get("properties", ())
    )
    return {"additionalProperties": False} | closed if lists_its_keys and schema.get("properties") else closed


def _cut_off(field: Field, answer: Answer) -> IncompleteAnswerError:
    return IncompleteAnswerError(
        f"The field {field.name!r} was cut off after {answer.completion_tokens} tokens. "
        "Raise [[max_new_tokens]], or bound its strings and lists."
    )
