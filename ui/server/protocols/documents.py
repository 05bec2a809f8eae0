"""vlm's own routes for a document: its text, or its fields."""

import asyncio
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, NotRequired

from pydantic import Field
from starlette.responses import Response
from typing_extensions import TypedDict

from vlm_pipeline.answers import FieldSource
from vlm_pipeline.errors import InputError
from vlm_pipeline.options.image import Detail
from vlm_pipeline.options.model import READING_MODEL, ModelOptions
from vlm_pipeline.options.schema import schema_file
from vlm_pipeline.pool import Models
from vlm_pipeline.tasks.base import Item, Row, Task
from vlm_pipeline.tasks.extract.options import ExtractOptions
from vlm_pipeline.tasks.read.options import ReadOptions
from vlm_pipeline.tasks.read.records import BlockRecord, PageSummary
from vlm_pipeline.tasks.read.transcript import Format, Transcript
from vlm_pipeline.ui.server.failures import Json, in_request_terms, json_response
from vlm_pipeline.ui.server.lifecycle import ModelRoute
from vlm_pipeline.ui.server.models import ModelMenu
from vlm_pipeline.ui.server.pictures import Picture, check_image_count, load_files
from vlm_pipeline.ui.server.protocols.fields import Body
from vlm_pipeline.ui.server.service import AdmittedRequest

READ_PATH, EXTRACT_PATH = "/v1/read", "/v1/extract"


class DocumentRequest(Body):
    file: str = Field(description="A picture or a PDF, as base64 or a data URI.")
    filename: str = Field("", description="Only a label.")
    pages: str | int | None = Field(None, description="Such as 2 or `1-3,5`. Default: all.")

    async def content(self, admitted: AdmittedRequest) -> bytes:
        (file,) = (await load_files([Picture(self.file)], admitted)).values()
        return file


class ReadRequest(DocumentRequest):
    format: Format = Field("markdown", description="Which text comes beside the blocks.")
    text_layer: bool = Field(True, description="Use a PDF's own text, where it matches the page.")
    prompt: str | None = Field(None, description="What to ask a model that writes Markdown.")
    model: str | None = Field(None, description=f"Default: {READING_MODEL}, or with `prompt` the server's own.")


class ReadReply(TypedDict):
    """A document's text. `problems` says what its pages lack, and each block lists its `doubtful` words."""

    markdown: NotRequired[str]
    html: NotRequired[str]
    format_version: int
    path: str
    pages: list[PageSummary]
    blocks: list[BlockRecord]
    problems: list[str]
    notes: list[str]
    model: str


class ExtractRequest(DocumentRequest):
    wanted: str | Json = Field(
        alias="schema", description="`receipt`, `invoice`, fields such as `shop, date date, tax float?`, or a schema."
    )
    date_order: Literal["day-first", "month-first"] | None = Field(None, description="Default: the document's own.")
    prompt: str | None = Field(None, description="What to tell the model before each field's question.")
    detail: Detail | None = None
    model: str | None = Field(None, description="Default: the server's own.")


class ExtractReply(TypedDict):
    """A document's fields. `doubtful` names those to check, `doubts` says why, and `sources` where each is printed."""

    fields: dict[str, Any]
    doubtful: list[str]
    doubts: dict[str, str]
    sources: dict[str, FieldSource]
    notes: list[str]
    model: str


async def _read(admitted: AdmittedRequest, body: Json) -> Response:
    """Turn a scan, a photographed page or a PDF into text."""
    # These load OpenCV.
    from vlm_pipeline.runs.inputs.pages import source_items
    from vlm_pipeline.tasks.read.task import Reading

    request, service = ReadRequest.read(body), admitted.service
    notes = request.notes()
    options = ReadOptions.of(request.model_dump(include={"pages", "text_layer", "prompt"}))
    name, model_options = await asyncio.to_thread(_reading_model, service.menu, request)
    file = await request.content(admitted)
    items = await asyncio.wrap_future(service.reader.submit(source_items, file, options.pages))
    check_image_count(len(items))

    rows = await _rows(admitted, model_options, Reading(options), items)
    notes += [in_request_terms(note, READ_PATH) for row in rows for note in row["notes"]]
    transcript = Transcript.of(request.filename, rows)
    text = {} if request.format == "json" else {request.format: getattr(transcript, request.format)}
    remarks = {"problems": transcript.problems, "notes": list(dict.fromkeys(notes))}
    return json_response(json.loads(transcript.json) | text | remarks | {"model": name})


def _reading_model(menu: ModelMenu, request: ReadRequest) -> tuple[str, ModelOptions]:
    """Return its name and options. As in `vlm read`, the usual one is fetched and loaded only if a page needs it."""
    if request.prompt is not None or (request.model != READING_MODEL and menu.find(request.model)):
        served = menu.for_answers(request.model)
        return served.name, served.options
    if menu.default.card.writes_doctags:
        return menu.default.name, menu.default.options
    return READING_MODEL, menu.default.options.for_another(READING_MODEL)


async def _extract(admitted: AdmittedRequest, body: Json) -> Response:
    """Find a schema's fields in a document. The wrong kind of document gets a 422."""
    from vlm_pipeline.tasks.extract.task import Extracting  # It loads OpenCV.

    request, service = ExtractRequest.read(body), admitted.service
    notes = request.notes()
    if isinstance(request.wanted, str) and schema_file(request.wanted):
        raise InputError("`schema` looks like a path, and the server reads no paths. Send the schema itself.")
    served = await asyncio.to_thread(service.menu.for_answers, request.model)
    options = ExtractOptions.of(
        {"schema": request.wanted} | request.model_dump(include={"pages", "date_order", "prompt"})
    )
    options = replace(options, date_order=options.date_order or served.generation.date_order)
    task = Extracting(options, replace(served.image_options, detail=request.detail or served.image_options.detail))

    (row,) = await _rows(admitted, served.options, task, [Item({}, images=(await request.content(admitted),))])
    notes += [in_request_terms(note, EXTRACT_PATH) for note in row.get("notes", ())]
    return json_response(row | {"notes": notes, "model": served.name})


async def _rows(admitted: AdmittedRequest, options: ModelOptions, task: Task, items: Sequence[Item]) -> list[Row]:
    from vlm_pipeline.runs.executors.local import LocalExecutor
    from vlm_pipeline.runs.run import Run

    service = admitted.service

    def work(models: Models) -> Iterator[Row]:
        # One item at a time, since the request has one place in the batch.
        run = Run(task, items, LocalExecutor(models, 1, service.reader, service.metrics.record, raises=True))
        admitted.over.add_done_callback(lambda _: run.cancel())
        return run.rows()

    return [row async for row in admitted.run(options, work)]


ROUTES = [
    ModelRoute(READ_PATH, _read, ReadRequest, ReadReply),
    ModelRoute(EXTRACT_PATH, _extract, ExtractRequest, ExtractReply),
]
