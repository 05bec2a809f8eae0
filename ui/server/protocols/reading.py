"""vlm's own route for turning a document into text."""

import asyncio
import json

from fastapi import APIRouter
from starlette.responses import Response

from vlm_pipeline.tasks.read.options import ReadOptions
from vlm_pipeline.tasks.read.transcript import Format, Transcript
from vlm_pipeline.ui.server.failures import Json, in_request_terms, json_response
from vlm_pipeline.ui.server.lifecycle import ModelResponse
from vlm_pipeline.ui.server.pictures import Picture, check_image_count, load_files
from vlm_pipeline.ui.server.protocols.fields import Body
from vlm_pipeline.ui.server.service import AdmittedRequest, Service

PATH = "/v1/read"


class ReadRequest(Body):
    labels = ("model", "filename")

    file: str
    format: Format = "markdown"
    pages: str | int | None = None
    text_layer: bool = True
    prompt: str | None = None


def routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post(PATH)
    async def read() -> Response:
        return ModelResponse(service, _read)

    return router


async def _read(admitted: AdmittedRequest, body: Json) -> Response:
    # These load OpenCV.
    from vlm_pipeline.runs.executors.local import LocalExecutor
    from vlm_pipeline.runs.inputs.pages import source_items
    from vlm_pipeline.runs.run import Run
    from vlm_pipeline.tasks.read.task import Reading

    request, service = ReadRequest.read(body), admitted.service
    notes = request.notes()
    (file,) = (await load_files([Picture(request.file)], admitted)).values()
    options = ReadOptions.of(request.model_dump(include={"pages", "text_layer", "prompt"}))
    items = await asyncio.wrap_future(service.reader.submit(source_items, file, options.pages))
    check_image_count(len(items))

    # One page at a time, since the request has one place in the batch.
    executor = LocalExecutor(service.models, 1, service.reader, service.metrics.record, raises=True)
    run = Run(Reading(options), items, executor)
    admitted.over.add_done_callback(lambda _: run.cancel())
    rows = [row async for row in service.run(run.rows)]
    notes += [in_request_terms(note, PATH) for row in rows for note in row["notes"]]
    transcript = Transcript.of(str(body.get("filename", "")), rows)
    said = json.loads(transcript.json) | (
        {} if request.format == "json" else {request.format: getattr(transcript, request.format)}
    )
    return json_response(
        said | {"model": service.name, "problems": transcript.problems, "notes": list(dict.fromkeys(notes))}
    )
