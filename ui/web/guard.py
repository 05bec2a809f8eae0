"""What stands between the network and Gradio.

Gradio keeps everyone's uploads in one folder, serves any of them to whoever names it, and fetches a URL that is given
in place of a file. Here each upload moves to its visitor's folder, and a request may name no other file.
"""

import json
import os
import re
import secrets
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response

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
_CONTENT_POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:"

Forward = Callable[[Request], Awaitable[Response]]


class UploadGuard:
    """An HTTP middleware, which also knows each visitor by a cookie."""

    def __init__(self, visitors: Visitors, port: int) -> None:
        self.visitors = visitors
        self._cookie = f"vlm-visitor-{port}"  # A browser shares its cookies between ports.

    def visitor(self, cookies: Mapping[str, str]) -> Visitor | None:
        token = self._token(cookies)
        return self.visitors.find(token) if token else None

    def may_use(self, visitor: Visitor | None, path: object) -> bool:
        """A program keeps no cookie. Its upload belongs to whoever knows its random folder."""
        if not isinstance(path, str) or "://" in path or "\0" in path:
            return False
        file = Path(os.path.realpath(path))
        if file.parent.parent == self.visitors.root:
            return file.parent.name.startswith("ask-")
        return visitor is not None and file.parent.parent == visitor.folder / "files"

    async def __call__(self, request: Request, forward: Forward) -> Response:
        path = request.scope["path"]
        try:
            response = await (self._api(request, forward) if path.startswith(_API) else forward(request))
        except InputError as error:
            response = JSONResponse({"error": str(error)}, 403)
        except HTTPException as error:
            response = PlainTextResponse(error.detail, error.status_code)
        except ClientDisconnect:
            response = PlainTextResponse("The request broke off.", 400)
        response.headers["Content-Security-Policy"] = _CONTENT_POLICY
        if path == "/":
            token = self._token(request.cookies) or secrets.token_hex(32)
            response.set_cookie(self._cookie, token, KEPT_DAYS * 86_400, httponly=True)
        elif path == "/logout":  # Everyone shares the login, so the next person must not inherit the cookie.
            response.delete_cookie(self._cookie)
        if path == "/" or path.startswith(f"{_API}file="):
            response.headers["Cache-Control"] = "no-store" if path == "/" else "private, no-cache"
        return response

    def _token(self, cookies: Mapping[str, str]) -> str | None:
        token = cookies.get(self._cookie, "")
        return token if re.fullmatch("[0-9a-f]{64}", token) else None

    async def _api(self, request: Request, forward: Forward) -> Response:
        route = request.scope["path"].removeprefix(_API)
        # Gradio trusts every other page on localhost.
        if not _OPEN_ROUTES.fullmatch(route) or request.headers.get("Sec-Fetch-Site") in ("same-site", "cross-site"):
            raise InputError("This route is closed.")
        visitor = self.visitor(request.cookies)
        if route.rstrip("/") == "upload":
            return await self._upload(request, forward, visitor)
        named: list[object] = [route.removeprefix("file=")] if route.startswith("file=") else []
        if request.method == "POST":
            if _length(request) > MAX_EVENT_BYTES:
                raise InputError(f"A request may take {MAX_EVENT_BYTES >> 20} MiB. Send less text.")
            try:
                named += _paths_in(json.loads(await request.body()))
            except (ValueError, RecursionError):
                raise InputError("The request is not JSON.") from None
        if not all(self.may_use(visitor, path) for path in named):
            raise InputError(ONLY_UPLOADS)
        return await forward(request)

    async def _upload(self, request: Request, forward: Forward, visitor: Visitor | None) -> Response:
        with visitor.receiving() if visitor else nullcontext():
            await run_in_threadpool(self.visitors.check_room, visitor, _length(request))
            # The reply is read here, so it must not be compressed.
            request.scope["headers"] = [each for each in request.headers.raw if each[0] != b"accept-encoding"]
            response: Any = await forward(request)
            body = b"".join([part async for part in response.body_iterator])
            if response.status_code != 200:
                raise HTTPException(response.status_code, body.decode())
            paths = json.loads(body)
            moved = {path: self._move(Path(path), visitor) for path in set(paths)}
            return JSONResponse([moved[path] for path in paths])

    def _move(self, upload: Path, visitor: Visitor | None) -> str:
        own = self.visitors.root / f"ask-{secrets.token_hex(16)}" / upload.name
        target = visitor.new_path(upload.name) if visitor else own
        target.parent.mkdir(exist_ok=True)
        upload.replace(target)
        with suppress(OSError):
            upload.parent.rmdir()
        return str(target)


def _length(request: Request) -> int:
    if "Content-Length" not in request.headers:
        raise InputError("The request must state its length.")
    return int(request.headers["Content-Length"])


def _paths_in(value: object) -> Iterator[object]:
    """Yield whatever Gradio might take for a file."""
    if isinstance(value, dict) and "path" in value:
        yield value["path"]
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _paths_in(each)
