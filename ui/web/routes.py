"""What the page's script calls. It sends each change until it is acknowledged, and asks what to draw."""

import asyncio
import io
from collections.abc import Callable
from functools import cache
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Request
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect
from starlette.responses import FileResponse, Response
from xxhash import xxh3_64_hexdigest

from vlm_pipeline.errors import InputError, VlmError
from vlm_pipeline.images.sources import MAX_FILE_BYTES
from vlm_pipeline.samples import SAMPLES
from vlm_pipeline.ui.server.failures import json_response
from vlm_pipeline.ui.web.tabs.chat import EXAMPLES
from vlm_pipeline.ui.web.uploads import cover, save_preview
from vlm_pipeline.ui.web.visitors import KEPT_SECONDS, Visitor, Visitors

MAX_SYNC_BYTES = 1 << 20
_PRIVATE = {"Cache-Control": "private, max-age=86400"}


class Operation(BaseModel):
    id: str
    action: str
    arguments: list[str] = []


class Sync(BaseModel):
    operations: list[Operation] = []
    epoch: str = ""  # of the visitor that the page shows
    drawn: dict[str, str] = {}  # a digest of each pane


def routes(visitors: Visitors, cookie: str, is_logged_in: Callable[[Request], bool]) -> APIRouter:
    def check(request: Request) -> None:
        if not is_logged_in(request):
            raise HTTPException(401, "Log in.")
        # Another site can make a browser post a form here, but not with this header.
        if request.method == "POST" and "x-vlm-page" not in request.headers:
            raise HTTPException(403, "Only the page itself may call this.")

    def known(request: Request) -> Visitor:
        if visitor := visitors.find(request.cookies.get(cookie)):
            return visitor
        raise HTTPException(409, "This visitor is not known.")

    router = APIRouter(prefix="/vlm", dependencies=[Depends(check)])

    @router.post("/sync")
    async def sync(request: Request) -> Response:
        asked = await _read_sync(request)
        try:
            visitor = visitors.find(request.cookies.get(cookie)) or visitors.admit()
        except VlmError as error:
            raise HTTPException(503, str(error)) from None
        response = json_response(await asyncio.to_thread(_synchronise, visitor, asked))
        response.set_cookie(cookie, visitor.token, max_age=KEPT_SECONDS, httponly=True, samesite="lax")
        return response

    @router.post("/upload/{tab}")
    async def upload(
        tab: str, id: str, name: str, request: Request, visitor: Annotated[Visitor, Depends(known)], more: bool = False
    ) -> Response:
        """`more` marks a file that was chosen with the one before, whose error it must not hide."""
        if tab not in visitor.tabs:
            raise HTTPException(404)
        file, room = visitor.new_upload(name), min(visitor.free_bytes, MAX_FILE_BYTES)
        try:
            with file.path.open("wb") as target:
                async for block in request.stream():  # to its end, or the browser would not read the reply
                    file.size += len(block)
                    target.write(block if file.size <= room else b"")
        except ClientDisconnect:
            return Response(status_code=499)

        def add() -> None:
            if file.size > room:
                raise InputError(
                    f"{file.name} is over the {room // 10**6} MB that are left for it. Remove other files."
                )
            visitor.tabs[tab].add(file)

        await asyncio.to_thread(visitor.attempt, id, tab, add, keeps_error=more)
        return Response(status_code=204)

    @router.get("/download/{tab}/{kind}")
    def download(tab: str, kind: str, visitor: Annotated[Visitor, Depends(known)]) -> Response:
        try:
            name, data = visitor.tabs[tab].download(kind)
        except (KeyError, InputError):
            raise HTTPException(404) from None
        headers = {"Content-Disposition": f'attachment; filename="{name}"', "Cache-Control": "no-store"}
        return Response(data, headers=headers, media_type="application/octet-stream")

    @router.get("/previews/{upload_id}/{name}.jpg")
    def preview(upload_id: str, name: str, visitor: Annotated[Visitor, Depends(known)]) -> Response:
        if (
            (file := visitor.uploads.get(upload_id))
            and name.isalnum()
            and (path := file.previews / f"{name}.jpg").exists()
        ):
            return FileResponse(path, headers=_PRIVATE)
        raise HTTPException(404)

    @router.get("/pictures/{tab}/{edition}/{name}")
    def picture(tab: str, name: str, visitor: Annotated[Visitor, Depends(known)]) -> Response:
        try:
            return Response(visitor.tabs[tab].picture(name), headers=_PRIVATE, media_type="image/jpeg")
        except (LookupError, InputError):
            raise HTTPException(404) from None

    @router.get("/examples/{name}")
    def example(name: str) -> Response:
        if name not in EXAMPLES:
            raise HTTPException(404)
        return Response(_example_cover(name), headers=_PRIVATE, media_type="image/jpeg")

    return router


async def _read_sync(request: Request) -> Sync:
    body = bytearray()
    try:
        async for block in request.stream():
            body += block
            if len(body) > MAX_SYNC_BYTES:
                raise HTTPException(413, "That text is too long for the page. Shorten it.")
        return Sync.model_validate_json(body)
    except (ClientDisconnect, ValidationError):
        raise HTTPException(400, "The page sent something that cannot be read.") from None


def _synchronise(visitor: Visitor, asked: Sync) -> dict[str, object]:
    """A page that shows another visitor, as after a restart, may only restore its controls."""
    is_current = asked.epoch == visitor.epoch
    for operation in asked.operations:
        if is_current or operation.action == "set":
            visitor.apply(operation.id, operation.action, operation.arguments)
    is_busy = visitor.is_busy  # before drawing, so that the last change is never missed
    digests = ((name, html, xxh3_64_hexdigest(html.encode(errors="replace"))) for name, html in visitor.panes().items())
    panes = {name: (digest, html) for name, html, digest in digests if asked.drawn.get(name) != digest}
    reply = {"epoch": visitor.epoch, "busy": is_busy or visitor.is_busy, "panes": panes}
    return reply if asked.drawn else reply | {"values": visitor.values}


@cache
def _example_cover(name: str) -> bytes:
    save_preview(cover(SAMPLES / name), data := io.BytesIO())
    return data.getvalue()
