"""A JSON answer put together from one question for each field. A small model answers those far better."""

import json
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from time import perf_counter
from typing import Any, cast

from vlm_pipeline.answers import Answer, Chunk, Chunks
from vlm_pipeline.decoders.asker import Asker, asking, combined
from vlm_pipeline.decoders.base import with_notes
from vlm_pipeline.errors import IncompleteAnswerError, InputError
from vlm_pipeline.messages import Message, Prompt, RawPrompt, images_in
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import DEFAULT_QUESTION
from vlm_pipeline.tasks.caption.sentences import one_sentence
from vlm_pipeline.tasks.caption.styles import STYLES, describe
from vlm_pipeline.tasks.extract.fields import Field
from vlm_pipeline.tasks.extract.values import read_date, read_number

MAX_FIELDS = 64
SHORT_ANSWER_TOKENS = 128

# Any other keyword ties fields together, which separate questions cannot honour.
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", "title", "description", "$defs", "$schema"}
_DEFAULT_PROMPTS = {DEFAULT_QUESTION, *(style.prompt for style in STYLES.values())}
_NOTHING = re.compile(r"none|nothing|null|n/a|unknown|unanswerable|not (?:\w+ ){0,3}\w+|no (?:\w+ )?\w+", re.IGNORECASE)
_UNREAD = object()


def extract(asker: Asker, prompt: Prompt, options: GenerationOptions, prefers_questions: bool) -> Chunks:
    """`prefers_questions` is what the model's family says of itself."""
    fields = _fields(prompt, options.schema)
    if options.extraction == "per-field" and not fields:
        raise InputError(
            f"[[extraction=per-field]] needs a question, and a plain object of up to {MAX_FIELDS} fields. Drop it."
        )
    is_better = any(images_in(prompt)) and (prefers_questions or any(each.kind == "date" for each in fields))
    if options.extraction == "per-field" or (
        fields and is_better and options.extraction == "auto" and options.logprobs is None
    ):
        if options.logprobs is not None:
            raise InputError(
                "[[extraction=per-field]] does not write the JSON token by token. Drop it, or [[logprobs]]."
            )
        return _PerField(asker, cast(Sequence[Message], prompt), options).start(fields)
    unused = ["[[date_order]] was not applied: the model wrote the JSON itself."] if options.date_order else []
    return with_notes(asker.start(prompt, options), unused)


def _fields(prompt: Prompt, schema: dict[str, Any]) -> list[Field]:
    properties = schema.get("properties")
    if isinstance(prompt, RawPrompt) or not prompt or prompt[-1].role != "user" or not prompt[-1].parts:
        return []
    if schema.keys() - _PLAIN_OBJECT or not isinstance(properties, dict) or len(properties) > MAX_FIELDS:
        return []
    import jsonschema  # slow to import

    is_sound = jsonschema.Draft202012Validator(jsonschema.Draft202012Validator.META_SCHEMA).is_valid(schema)
    if not is_sound or schema.get("type", "object") != "object" or set(schema.get("required", ())) - properties.keys():
        return []
    return [Field.of(name, each, schema) for name, each in properties.items()]


class _PerField:
    def __init__(self, asker: Asker, messages: Sequence[Message], options: GenerationOptions) -> None:
        self._asker, self._messages, self._options = asker, messages, options
        self._plain = options.unconstrained()
        typed = messages[-1].parts[-1]
        self._context = (
            f"{typed}\n" if isinstance(typed, str) and typed.strip() and typed not in _DEFAULT_PROMPTS else ""
        )

    def start(self, fields: list[Field]) -> Chunks:
        self._asker.start(self._messages, self._options).close()  # refuses what the decoder could not fall back on
        return self._run(fields)

    def _run(self, fields: list[Field]) -> Chunks:
        started = perf_counter()
        # The first question leaves the images in the prefix cache, and the others share them.
        results = [self._answer(fields[0])]
        with ThreadPoolExecutor(self._asker.decoder.batch_size) as pool:
            results += pool.map(self._answer, fields[1:])
        for at, field in enumerate(fields):
            if field.style == "alt-text" and [value for value, _ in results].count(results[at][0]) > 1:
                results[at] = self._in_other_words(field) or results[at]
        values = {field.name: value for field, (value, _) in zip(fields, results, strict=True)}
        answers = [answer for _, answer in results]
        whole = combined(answers, "", perf_counter() - started)
        if whole.finish_reason == "stop":
            sure = {
                name: each.confidence for name, each in zip(values, answers, strict=True) if each.confidence is not None
            }
            text = json.dumps(values, ensure_ascii=False)
            whole = replace(whole, text=text, confidences=sure, confidence=min(sure.values(), default=None))
        yield Chunk(whole.text, whole)

    def _answer(self, field: Field) -> tuple[Any, Answer]:
        value, answer = (_UNREAD, None) if field.kind == "json" else self._in_words(field)
        if answer and answer.finish_reason == "cancelled":
            return None, answer
        if answer and value is not _UNREAD and self._fits(field, value):
            return value, answer
        if answer and field.is_nullable and value is _UNREAD:
            return None, answer
        forced = self._asker.ask(self._prompt(field), replace(self._options, schema=self._schema_of(field)))
        if forced.finish_reason == "cancelled":
            return None, forced
        if forced.finish_reason != "stop":
            raise IncompleteAnswerError(
                f"The field {field.name!r} was cut off after {forced.completion_tokens} tokens. "
                "Raise [[max_new_tokens]], or bound its strings and lists."
            )
        if answer and value is _UNREAD:  # the grammar made the model write something that it had not found
            note = f"The model gave no {field.words} of the right form, so that field is a guess."
            forced = replace(forced, confidence=0.0, notes=(*forced.notes, note))
        return json.loads(forced.text)[field.name], forced

    def _in_words(self, field: Field) -> tuple[Any, Answer]:
        if field.style:
            answer = describe(field.style, self._asker, self._messages, self._plain, self._context)
            value = answer.text.split(", ")[: field.schema.get("maxItems")] if field.kind == "list" else answer.text
            return value if answer.text else _UNREAD, answer
        limit = self._plain.max_new_tokens
        options = replace(
            self._plain,
            choices=tuple(field.choices),
            max_new_tokens=limit
            if self._plain.enable_thinking or "max_new_tokens" in self._plain.changed()
            else SHORT_ANSWER_TOKENS,
        )
        answer = self._asker.ask(self._prompt(field), options)
        if answer.finish_reason != "stop" and not (field.kind == "list" and answer.finish_reason == "repetition"):
            return _UNREAD, answer
        return (field.choices[answer.text], answer) if field.choices else self._read(field, answer)

    def _in_other_words(self, field: Field) -> tuple[str, Answer] | None:
        """For alt text that came out the same as the caption."""
        options = replace(self._plain, max_new_tokens=min(self._plain.max_new_tokens, SHORT_ANSWER_TOKENS))
        answer = describe("detailed", self._asker, self._messages, options, self._context)
        text = one_sentence(answer.text, is_cut=False)
        return (text, answer) if text and self._fits(field, text) else None

    def _read(self, field: Field, answer: Answer) -> tuple[Any, Answer]:
        # A small model may follow its answer with a remark, or go on reading the page.
        ending = "\n" if field.words.endswith(("total", "amount", "price")) else r"\n[\n#]"
        text = (answer.text.strip() if field.kind == "list" else re.split(ending, answer.text.strip())[0]).removesuffix(
            "."
        )
        if not text or (field.is_nullable and _NOTHING.fullmatch(text)):
            return _UNREAD, answer
        if field.kind == "list":
            items = (each.strip(" -*•.").removeprefix("and ") for each in re.split(r",\s|[;\n]", text))
            whole = list(items)[: None if answer.finish_reason == "stop" else -1]
            return list(dict.fromkeys(filter(None, whole)))[: field.schema.get("maxItems")], answer
        if field.kind == "date":
            if (found := read_date(text, self._options.date_order == "month-first")) is None:
                return _UNREAD, answer
            if found.is_ambiguous and self._options.date_order is None:
                note = (
                    "A date such as 01/02/2024 was read day first. For the other way, give [[date_order=month-first]]."
                )
                answer = replace(answer, notes=(*answer.notes, note))
            return found.value.isoformat(), answer
        if field.kind in ("number", "integer"):
            if (number := read_number(text)) is None or (field.kind == "integer" and not number.is_integer()):
                return _UNREAD, answer
            return int(number) if field.kind == "integer" else number, answer
        is_date = "date" in field.words.split() and "time" not in field.words
        return found.printed if is_date and (found := read_date(text, False)) else text, answer

    def _prompt(self, field: Field) -> list[Message]:
        return asking(self._messages, self._context + field.question())

    def _schema_of(self, field: Field) -> dict[str, Any]:
        root = self._options.schema
        own = {"properties": {field.name: root["properties"][field.name]}, "required": [field.name]}
        return {"type": "object", "$defs": root.get("$defs", {}), "additionalProperties": False, **own}

    def _fits(self, field: Field, value: Any) -> bool:
        import jsonschema
        from referencing import Registry  # an empty one, or a $ref would be downloaded

        checker = jsonschema.Draft202012Validator(
            self._schema_of(field), registry=Registry(), format_checker=jsonschema.FormatChecker()
        )
        return checker.is_valid({field.name: value})
