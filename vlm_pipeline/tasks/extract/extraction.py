"""The fields of a whole file, however many pages it has."""

import json
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from vlm_pipeline.answers import FieldSource
from vlm_pipeline.errors import IncompleteAnswerError, InputError, WrongDocumentError
from vlm_pipeline.images.reading import ImageSource, Page, read_pages
from vlm_pipeline.images.sources import name_of
from vlm_pipeline.messages import Message, PromptImage
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import DEFAULT_QUESTION, ImageOptions
from vlm_pipeline.pool import Models
from vlm_pipeline.tasks.base import Requests
from vlm_pipeline.tasks.blank import minding_blanks
from vlm_pipeline.tasks.extract.document import PrintedDocument
from vlm_pipeline.tasks.extract.evidence import Evidence
from vlm_pipeline.tasks.extract.fields import MAX_FIELDS
from vlm_pipeline.tasks.extract.form import Form
from vlm_pipeline.tasks.extract.options import ExtractOptions
from vlm_pipeline.tasks.extract.pages import layer_of
from vlm_pipeline.tasks.extract.strategy import answer_schema

MAX_PAGES = 200  # whose print is searched
MAX_PAGES_SHOWN = 3  # to the model
_PAGES_SHARE = 0.75  # of the context, which also holds a question and its answer


@dataclass(frozen=True)
class Extraction:
    """What a file states.

    Attributes:
        fields: Each field's value, as the schema has it.
        doubts: For each field that someone should look at, the reason.
        sources: For each field that was read off the page, where, and as what text.
        notes: What else the user should know.
    """

    fields: dict[str, Any]
    doubts: dict[str, str] = field(default_factory=dict)
    sources: dict[str, FieldSource] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @property
    def doubtful(self) -> tuple[str, ...]:
        """The names of the fields that someone should look at."""
        return tuple(self.doubts)

    def as_row(self) -> dict[str, Any]:
        """As in a row of `vlm extract`."""
        return {"fields": self.fields, "doubtful": list(self.doubts), "doubts": self.doubts, "sources": self.sources}

    def as_instance(self, model: Any) -> Any:
        """Return the fields as an instance of a pydantic class.

        Args:
            model: The class, whose own validators may refuse the fields.
        """
        from pydantic import ValidationError

        try:
            return model.model_validate_json(json.dumps(self.fields))
        except ValidationError as error:
            first = error.errors()[0]
            raise IncompleteAnswerError(
                f"{model.__name__} refuses the fields {self.fields}: {first['msg']}. "
                "Pass its model_json_schema() to get them as they are."
            ) from error


def form_of(options: ExtractOptions) -> Form:
    form = Form(options.schema)
    if not form.fields:
        raise InputError(
            f"[[schema]] must be a plain object of up to {MAX_FIELDS} fields here. "
            'Give receipt, invoice, or fields such as "shop, date date, total float".'
        )
    return form


def extract_file(
    models: Models,
    source: ImageSource,
    options: ExtractOptions,
    image_options: ImageOptions = ImageOptions(),  # noqa: B008 (it is frozen)
    requests: Requests | None = None,
) -> Extraction:
    """Search the print of every page, and show the model the pages on which the values seem to be.

    In a run, `requests` limits how many files are open at once, and cancels the work when the run stops.
    Raises `WrongDocumentError` if the file is not the kind of document that the schema describes.
    """
    prepare = partial(_prepare, models, source, options, image_options)
    evidence, shown, notes = requests.read(prepare) if requests else prepare()
    question = Message("user", (*shown, options.prompt or DEFAULT_QUESTION))
    generation = GenerationOptions(schema=options.schema, date_order=options.date_order, extraction="per-field")
    strategy = minding_blanks(partial(answer_schema, models=models, known=evidence))
    stream = models.pipeline.respond([question], generation, strategy)
    answer = requests.collect(stream) if requests else stream.collect()
    if answer.finish_reason == "cancelled":
        raise CancelledError
    notes += [note for note in answer.notes if not any(map(note.endswith, answer.doubts.values()))]
    return Extraction(json.loads(answer.text), answer.doubts, answer.sources, tuple(notes))


def _prepare(
    models: Models, source: ImageSource, options: ExtractOptions, image_options: ImageOptions
) -> tuple[Evidence, list[PromptImage], list[str]]:
    """The evidence in a file's print, the pages to show the model, and a note if it should have seen more."""
    form = form_of(options)
    expects_print = any(leaf.is_printed for leaf in form.leaves)
    layers = []
    pages: dict[int, Callable[[], Page]] = {}
    with closing(read_pages(source, options.pages, spare_pictures=True, with_text=form.may_be_printed)) as read:
        for page in read:
            if len(pages) == MAX_PAGES or (page.count > MAX_PAGES and options.pages is None):
                raise InputError(f"{name_of(source)} has over {MAX_PAGES} pages. Choose fewer with [[pages]].")
            pages[page.number] = page.again() if pages else partial(_same, page)
            layers += [(page.number, layer_of(page, models, expects_print))] if form.may_be_printed else []
    evidence = form.evidence_in(PrintedDocument(layers), options.date_order)
    mismatch = form.mismatch(evidence) if layers else None
    if mismatch:
        raise WrongDocumentError(f"This is no {form.title}: {mismatch}. Leave it out, or give another [[schema]].")

    shown: dict[int, PromptImage] = {}
    for number in _telling_pages(form, evidence, list(pages)):
        image = models.pipeline.prepare(pages[number](), image_options)
        tokens = sum(each.views.tokens for each in (image, *shown.values()))
        if not shown or tokens <= _PAGES_SHARE * models.pipeline.decoder.context_length:
            shown[number] = image
    rests_on_model = evidence.document.is_partly_unread or not all(leaf.is_printed for leaf in form.leaves)
    note = f"Of {len(pages)} pages, the model saw only {', '.join(map(str, sorted(shown)))}."
    notes = [note] if rests_on_model and len(shown) < len(pages) else []
    return evidence, [shown[number] for number in sorted(shown)], notes


def _same(page: Page) -> Page:
    return page


def _telling_pages(form: Form, evidence: Evidence, numbers: list[int]) -> list[int]:
    """The pages that hold each field's likeliest value. Failing those, the first and the last."""
    sought = [term for term in form.terms if term.kind not in ("currency", "items")]
    best = [option.candidate.row.page for term in sought for option in evidence.options(term)[:1]]
    ends = [numbers[0], numbers[-1]] if not best or evidence.document.is_partly_unread else []
    return list(dict.fromkeys([*best, *ends]))[:MAX_PAGES_SHOWN]
