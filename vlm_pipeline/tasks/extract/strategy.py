"""Answers under a schema: field by field, or by the model writing all the JSON, which is then checked."""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from threading import Event
from time import perf_counter
from typing import Any, cast

from vlm_pipeline.answers import Answer, Chunk, Chunks, FieldSource
from vlm_pipeline.decoders.asker import Asker, combined
from vlm_pipeline.decoders.base import with_notes
from vlm_pipeline.errors import InputError
from vlm_pipeline.images.boxes import Box
from vlm_pipeline.messages import Message, Prompt, RawPrompt, images_in
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.pool import Models
from vlm_pipeline.tasks.extract.document import PrintedDocument, squeezed
from vlm_pipeline.tasks.extract.evidence import Evidence
from vlm_pipeline.tasks.extract.fields import MAX_FIELDS, Field
from vlm_pipeline.tasks.extract.findings import FieldValue, Said
from vlm_pipeline.tasks.extract.form import Form
from vlm_pipeline.tasks.extract.pages import print_in
from vlm_pipeline.tasks.extract.questions import Questioner

_DOUBTFUL_CONFIDENCE = 0.5  # a doubtful field's confidence is scaled by this


def answer_schema(
    asker: Asker, prompt: Prompt, options: GenerationOptions, models: Models, known: Evidence | None = None
) -> Chunks:
    """A strategy. `known` is the evidence of a whole document, of which the prompt may show only some pages."""
    form = Form(options.schema)
    is_question = not isinstance(prompt, RawPrompt) and prompt and prompt[-1].role == "user" and prompt[-1].parts
    fields = form.fields if is_question else []
    if options.extraction == "per-field" and not fields:
        raise InputError(
            f"[[extraction=per-field]] needs a question, and a plain object of up to {MAX_FIELDS} fields. Drop it."
        )
    if options.extraction == "per-field" and options.logprobs is not None:
        raise InputError("[[extraction=per-field]] does not write the JSON token by token. Drop it, or [[logprobs]].")
    messages, has_images = cast(Sequence[Message], prompt), any(images_in(prompt))

    def read(cancel: Event) -> Evidence:
        expects_print = any(leaf.is_printed for leaf in form.leaves)
        document = print_in(messages, models, cancel, expects_print) if form.may_be_printed else PrintedDocument([])
        return form.evidence_in(document, options.date_order)

    find_evidence = (lambda _: known) if known else read
    vision = models.pipeline.vision
    is_better = bool(vision and vision.processor.prefers_questions) or any(leaf.is_printed for leaf in form.leaves)
    is_auto = options.extraction == "auto" and options.logprobs is None
    written = asker.start(prompt, options)  # also refuses what the decoder could not fall back on
    if options.extraction == "per-field" or (fields and has_images and is_better and is_auto):
        written.close()
        return _by_field(form, asker, messages, options, models, find_evidence)
    unused = ["[[date_order]] was not applied: the model wrote the JSON itself."] if options.date_order else []
    written = with_notes(written, unused)
    return _checked(written, form, asker, find_evidence) if fields and has_images else written


def _by_field(
    form: Form,
    asker: Asker,
    messages: Sequence[Message],
    options: GenerationOptions,
    models: Models,
    find_evidence: Callable[[Event], Evidence],
) -> Chunks:
    started, model = perf_counter(), Questioner(asker, messages, options, models)
    found: dict[Field, FieldValue] = {}
    notes: list[str] = []
    with suppress(CancelledError):
        evidence = find_evidence(asker.cancel)
        mismatch = form.mismatch(evidence) if evidence.document.pages else None
        notes += [f"This is no {form.title}: {mismatch}."] if mismatch else []

        def fill(field: Field) -> FieldValue:
            is_void = mismatch and field.is_printed and field.is_nullable
            return FieldValue(None) if is_void else form.fill(field, evidence, model)

        # The first question leaves the images in the prefix cache, and the others share them.
        rest = list(form.leaves)
        while rest and not model.answers:
            field = rest.pop(0)
            found[field] = fill(field)
        with ThreadPoolExecutor(asker.decoder.batch_size) as pool:
            found |= zip(rest, pool.map(fill, rest), strict=True)
        for field, each in found.items():
            if field.style == "alt-text" and [other.value for other in found.values()].count(each.value) > 1:
                found[field] = model.in_other_words(field) or each
        found = form.checked(found, evidence)
    tokens = 0 if model.answers else asker.decoder.count_tokens(messages, options)
    unasked = Answer(text="", finish_reason="stop", prompt_tokens=tokens, completion_tokens=0)
    answer = combined(model.answers or [unasked], "", perf_counter() - started)
    if asker.cancel.is_set():
        yield Chunk("", replace(answer, finish_reason="cancelled"))
        return
    whole = {field.name: _whole(field, found) for field in form.fields if not _is_left_out(field, found)}
    text = json.dumps({name: each.value for name, each in whole.items()}, ensure_ascii=False)
    confidences = {
        name: each.confidence * (_DOUBTFUL_CONFIDENCE if each.doubt else 1)
        for name, each in whole.items()
        if each.confidence is not None
    }
    answer = replace(answer, text=text, confidences=confidences, confidence=min(confidences.values(), default=None))
    yield Chunk(text, _marked(replace(answer, notes=(*answer.notes, *notes)), whole))


def _checked(chunks: Chunks, form: Form, asker: Asker, find_evidence: Callable[[Event], Evidence]) -> Chunks:
    """The JSON has been sent by the time that it is whole, so a value that the print belies is only marked."""
    with closing(chunks):
        for chunk in chunks:
            answer = chunk.answer
            if answer and answer.finish_reason == "stop" and form.may_be_printed:
                with suppress(CancelledError):
                    answer = _compared(answer, form, find_evidence(asker.cancel))
            yield replace(chunk, answer=answer)


def _compared(answer: Answer, form: Form, evidence: Evidence) -> Answer:
    written = _WrittenValues(json.loads(answer.text))
    found = {}
    for field in form.leaves:
        value, printed = written.of(field), form.printed(field, evidence, written)
        if printed is None:
            found[field] = form.unsupported(field, FieldValue(value), evidence)
        elif printed.value == value or (isinstance(value, str) and squeezed(value) == squeezed(str(printed.value))):
            found[field] = printed
        else:
            stated = "states none" if printed.value is None else f"has {str(printed.value)[:60]}"
            found[field] = FieldValue(value, doubt=f"The document {stated}.")
    found = form.checked(found, evidence)
    return _marked(answer, {field.name: _whole(field, found) for field in form.fields})


class _WrittenValues:
    """JSON that the model has written, as its word on each field."""

    def __init__(self, values: Any) -> None:
        self._values = values

    def of(self, field: Field) -> Any:
        value = self._values
        for name in (*field.parents, field.name):
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def say(self, field: Field) -> Said:
        return Said("" if self.of(field) is None else str(self.of(field)), None)

    def choose(self, field: Field, texts: Sequence[str], passage: str) -> str:
        return self.say(field).text


def _is_left_out(field: Field, found: dict[Field, FieldValue]) -> bool:
    return not (field.members or field.is_required or field.is_nullable) and found[field].value is None


def _whole(field: Field, found: dict[Field, FieldValue]) -> FieldValue:
    """An object is put together from its members."""
    if not field.members:
        return found[field]
    members = {each.name: _whole(each, found) for each in field.members if not _is_left_out(each, found)}
    return FieldValue(
        {name: each.value for name, each in members.items()},
        _around([each.source for each in members.values() if each.source]),
        " ".join(f"{name}: {each.doubt}" for name, each in members.items() if each.doubt),
        min((each.confidence for each in members.values() if each.confidence is not None), default=None),
    )


def _around(parts: list[FieldSource]) -> FieldSource | None:
    if not parts:
        return None
    box = list(Box.around(Box(*each["box"]) for each in parts if each["page"] == parts[0]["page"]))
    return {"page": parts[0]["page"], "box": box, "text": "\n".join(each["text"] for each in parts), "parts": parts}


def _marked(answer: Answer, whole: dict[str, FieldValue]) -> Answer:
    doubts = {name: each.doubt for name, each in whole.items() if each.doubt}
    sources = {name: each.source for name, each in whole.items() if each.source}
    by_reason = {reason: [name for name in doubts if doubts[name] == reason] for reason in doubts.values()}
    notes = [f"Check {', '.join(names)}. {reason}" for reason, names in by_reason.items()]
    return replace(answer, doubtful=tuple(doubts), doubts=doubts, sources=sources, notes=(*answer.notes, *notes))
