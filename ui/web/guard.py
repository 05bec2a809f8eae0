"""What stands between the network and Gradio.

Gradio keeps everyone's uploads in one folder, serves any of them to whoever names it, and fetches a URL that is given
in place of a file. Here each upload moves to its visitor's folder, and a request may name no other file.
"""

import json
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware.base import RequestResponseEndpoint
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from vlm_pipeline.errors import InputError
from vlm_pipeline.ui.web.visitors import KEPT_DAYS, Visitor, Visitors

ONLY_UPLOADS = "Only your own uploads are read, never a path or an address. Upload the file."
MAX_EVENT_BYTES = 16 << 20

_API = "/gradio_api/"
# The rest of Gradio's routes would proxy other hosts, copy a session or run a component's own code.
_OPEN_ROUTES = re.compile(
    r"(info|openapi\.json|app_id|login_check|upload|upload_progress|queue/join|queue/data|cancel|reset)/?"
    r"|(run|api|call|heartbeat)/.*|file=.*",
    re.DOTALL,
)


class PageGuard:
    """An HTTP middleware, which also knows each visitor by a cookie."""

    def __init__(self, visitors: Visitors, port: int) -> None:
        self._visitors, self._cookie = visitors, f"vlm-visitor-{port}"  # A browser shares its cookies between ports.

    async def __call__(self, request: Request, forward: RequestResponseEndpoint) -> Response:
        path, token = request.scope["path"], request.cookies.get(self._cookie, "")
        # Programs keep no cookie, so they share the empty token. Only its uploader knows a file's random folder.
        token = token if re.fullmatch("[0-9a-f]{64}", token) else ""
        try:
            response = await (self._api(request, forward, token) if path.startswith(_API) else forward(request))
        except (InputError, ClientDisconnect) as error:
            response = JSONResponse({"error": str(error)}, 403)
        except HTTPException as refusal:
            response = Response(refusal.detail, refusal.status_code)
        response.headers["Content-Security-Policy"] = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:"
        if path == "/":
            response.set_cookie(self._cookie, token or secrets.token_hex(32), KEPT_DAYS * 86_400, httponly=True)
        elif path == "/logout":  # Everyone shares the login, so the next person must not inherit the cookie.
            response.delete_cookie(self._cookie)
        if path == "/" or path.startswith(f"{_API}file="):
            response.headers["Cache-Control"] = "no-store" if path == "/" else "private, no-cache"
        return response

    async def _api(self, request: Request, forward: RequestResponseEndpoint, token: str) -> Response:
        route = request.scope["path"].removeprefix(_API)
        # Gradio trusts every other page on localhost.
        if not _OPEN_ROUTES.fullmatch(route) or request.headers.get("Sec-Fetch-Site") in ("same-site", "cross-site"):
            raise InputError("This route is closed.")
        if request.method == "POST" and "Content-Length" not in request.headers:
            raise InputError("The request must state its length.")
        visitor, size = self._visitors.find(token), int(request.headers.get("Content-Length", 0))
        request.state.visitor = visitor if token else None
        if route.rstrip("/") == "upload":
            work = visitor.works.get(request.query_params.get("tab", ""))  # page.js names it. A program has none.
            with work.uploading() if work else nullcontext():
                return await _upload(request, forward, visitor, size)
        if size > MAX_EVENT_BYTES:
            raise InputError(f"A request may take {MAX_EVENT_BYTES >> 20} MiB. Send less text.")
        named: list[object] = [route.removeprefix("file=")] if route.startswith("file=") else []
        try:
            named += _paths_in(json.loads(await request.body())) if size else ()
        except (ValueError, RecursionError):
            raise InputError("The request is not JSON.") from None
        if not all(_is_own(visitor, path) for path in named):
            raise InputError(ONLY_UPLOADS)
        return await forward(request)


async def _upload(request: Request, forward: RequestResponseEndpoint, visitor: Visitor, size: int) -> Response:
    """Raises `HTTPException` if Gradio refuses the upload."""
    await run_in_threadpool(visitor.check_room, size)
    # The reply is read here, so it must not be compressed.
    request.scope["headers"] = [each for each in request.headers.raw if each[0] != b"accept-encoding"]
    response: Any = await forward(request)
    body = b"".join([part async for part in response.body_iterator])
    if response.status_code != 200:
        raise HTTPException(response.status_code, body.decode(errors="replace"))
    paths = json.loads(body)
    moved = {path: Path(path).replace(visitor.new_path(Path(path).name)) for path in set(paths)}
    return JSONResponse([str(moved[path]) for path in paths])


def _refuse_broken_upload(request: Request, error: Exception) -> Response:
    if not request.scope["path"].rstrip("/").endswith(f"{_API}upload"):
        raise error
    return Response(f"The upload was cut off or could not be stored. Send it again. {error}", 400)


# Gradio lets these escape from an upload that is cut off or malformed, and the server would print their tracebacks.
UPLOAD_ERROR_HANDLERS = dict.fromkeys((ClientDisconnect, OSError, TypeError, ValueError), _refuse_broken_upload)


def _is_own(visitor: Visitor, path: object) -> bool:
    is_path = isinstance(path, str) and "://" not in path and "\0" not in path
    return is_path and Path(os.path.realpath(str(path))).parent.parent == visitor.folder / "files"


def _paths_in(value: object) -> Iterator[object]:
    """Yield whatever Gradio might take for a file."""
    if isinstance(value, dict) and "path" in value:
        yield value["path"]
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _paths_in(each)
