"""vlm's own route for turning a document into text."""

import asyncio
import json
from collections.abc import Callable, Iterator

from fastapi import APIRouter
from starlette.responses import Response

from vlm_pipeline.answers import Answer, Stream
from vlm_pipeline.tasks.base import Item, Requests, Row, T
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
    from vlm_pipeline.tasks.read.task import Reading  # loads OpenCV

    notes, service = (request := ReadRequest.read(body)).notes(), admitted.service
    (file,) = (await load_files([Picture(request.file)], admitted)).values()
    task = Reading(ReadOptions.of(request.model_dump(include={"pages", "text_layer", "prompt"})), file)
    items = await asyncio.wrap_future(service.reader.submit(task.items))
    check_image_count(len(items))

    def rows() -> Iterator[Row]:
        """One page at a time, since the request has one place in the batch."""
        task.check(service.models, Item({}))
        for item in items:
            result = task.perform(item, _ServerRequests(admitted))
            notes.extend(in_request_terms(note, PATH) for note in result.notes)
            yield item.fields | result.row

    transcript = Transcript.of(str(body.get("filename", "")), [row async for row in service.run(rows)])
    said = json.loads(transcript.json) | (
        {} if request.format == "json" else {request.format: getattr(transcript, request.format)}
    )
    return json_response(
        said | {"model": service.name, "problems": transcript.problems, "notes": list(dict.fromkeys(notes))}
    )


class _ServerRequests(Requests):
    def __init__(self, admitted: AdmittedRequest) -> None:
        self.models, self._admitted = admitted.service.models, admitted

    def read(self, reading: Callable[[], T]) -> T:
        self._admitted.raise_if_over()
        return self._admitted.service.reader.submit(reading).result()

    def collect(self, stream: Stream) -> Answer:
        self._admitted.over.add_done_callback(lambda _: stream.close())
        self._admitted.service.metrics.record(answer := stream.collect())
        return answer
