"""vlm's own route for searching an index."""

import asyncio

from pydantic import Field
from starlette.responses import Response

from vlm_pipeline.images.reading import read_page
from vlm_pipeline.pool import Models
from vlm_pipeline.tasks.search.queries import DEFAULT_LIMIT, ENOUGH_PIXELS, SearchHit, SearchReply
from vlm_pipeline.ui.server.failures import Json, RequestError, json_response
from vlm_pipeline.ui.server.lifecycle import ModelRoute
from vlm_pipeline.ui.server.pictures import Picture, load_files
from vlm_pipeline.ui.server.protocols.fields import Body
from vlm_pipeline.ui.server.service import AdmittedRequest

MAX_HITS = 1000


class SearchRequest(Body):
    labels = ()  # Only the index's own model can search it, so a `model` gets a note.

    query: str = Field("", description="What to look for, in any major language.")
    like: str | None = Field(None, description="A picture to find others like, as base64 or a data URI.")
    limit: int = Field(DEFAULT_LIMIT, ge=1, le=MAX_HITS)


async def _search(admitted: AdmittedRequest, body: Json) -> Response:
    """Find the photos and pages of the server's index that match some words, or a picture."""
    request, service = SearchRequest.read(body), admitted.service
    notes, index = request.notes(), service.index
    if index is None:
        raise RequestError(403, "search_is_off", "This server shares no index. Start it with --index FILE.")
    files = await load_files([Picture(request.like)] if request.like else [], admitted)

    def work(models: Models) -> list[SearchHit]:
        pages = [service.reader.submit(read_page, file, 1, ENOUGH_PIXELS).result() for file in files.values()]
        return index.search(models, request.query, pages[0].rgb if pages else None, request.limit)

    options = await asyncio.to_thread(index.model_options)
    return json_response({"hits": [hit async for hit in admitted.run(options, work)], "notes": notes})


ROUTE = ModelRoute("/v1/search", _search, SearchRequest, SearchReply)
