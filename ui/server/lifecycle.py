"""One request's life: admission, its body, the reply, and a watch for the client leaving."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import NamedTuple

from pydantic import BaseModel
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from vlm_pipeline.errors import InputError
from vlm_pipeline.ui.server.failures import Json, RequestError, log
from vlm_pipeline.ui.server.service import AdmittedRequest, Service, check_request_size, client_left

UPLOAD_SECONDS = 120.0
STALL_SECONDS = 20.0  # without a byte; until then, what has come counts against the memory for requests
MAX_JSON_VALUES = 500_000  # a small value takes some 30 times its size once it is parsed
MAX_SHORT_BYTES = 1 << 16

Handler = Callable[[AdmittedRequest, Json], Awaitable[Response]]


class ModelRoute(NamedTuple):
    """A POST route whose requests wait in the queue. The types, and the handler's docstring, go into /openapi.json."""

    path: str
    handler: Handler
    body: type[BaseModel]
    reply: type | None = None  # Only vlm's own routes describe theirs.


class ModelResponse(Response):
    """A response that does the work itself, so that the request keeps its place until its last byte is sent."""

    def __init__(self, service: Service, handler: Handler) -> None:
        super().__init__()
        self._service, self._handler = service, handler
        self._replying = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, path = perf_counter(), scope["path"]
        failure, admitted, summary = None, None, ""
        try:
            with self._service.receive() as admitted:
                await self._serve(admitted, Request(scope, receive), send)
                summary = admitted.summary
        except asyncio.CancelledError:
            failure = RequestError(503, "shutting_down", "The server is shutting down. Try again later.")
        except Exception as error:
            failure = RequestError.of(error)
            _drop_tracebacks(error)
        status, seconds = failure.status if failure else 200, perf_counter() - started
        self._service.metrics.requests.labels(path, status).inc()
        self._service.metrics.seconds.observe(seconds)
        log.info("%d %s %.1f s. %s", status, path, seconds, failure or summary)
        if failure and not self._replying:
            await failure.response(path)(scope, receive, send)
        elif failure and admitted and admitted.error_frame:
            await send({"type": "http.response.body", "body": admitted.error_frame(failure).encode()})

    async def _serve(self, admitted: AdmittedRequest, request: Request, send: Send) -> None:
        body = await _read_json(admitted, request)
        with self._service.place():
            await self._reply_unless_left(admitted, body, request, send)

    async def _reply_unless_left(self, admitted: AdmittedRequest, body: Json, request: Request, send: Send) -> None:
        replying = asyncio.create_task(self._reply(admitted, body, request, send))
        leaving = asyncio.create_task(_disconnection(request.receive))
        try:
            await asyncio.wait([replying, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not replying.done():
                raise client_left()
            replying.result()
        finally:
            replying.cancel()
            leaving.cancel()

    async def _reply(self, admitted: AdmittedRequest, body: Json, request: Request, send: Send) -> None:
        response = await self._handler(admitted, body)
        self._replying = True
        if isinstance(response, StreamingResponse):
            await response.stream_response(send)  # calling it would add a second listener for the client leaving
        else:
            await response(request.scope, request.receive, send)


def _drop_tracebacks(error: BaseException | None) -> None:
    """A cycle through their frames would keep the body in memory. In Python 3.12, `numbered` makes one."""
    while error is not None:
        error.__traceback__, error = None, error.__context__


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _read_json(admitted: AdmittedRequest, request: Request) -> Json:
    """Whatever its Content-Type, since `curl -d` calls JSON a form."""
    check_request_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(UPLOAD_SECONDS), asyncio.timeout(STALL_SECONDS) as stall:
            async for block in request.stream():
                stall.reschedule(asyncio.get_running_loop().time() + STALL_SECONDS)
                admitted.hold(len(block))
                body += block
    except ClientDisconnect:
        raise client_left() from None
    except TimeoutError:
        raise RequestError(
            408, "timeout", f"The upload stalled, or took over {UPLOAD_SECONDS:g} s. Try again."
        ) from None
    return await asyncio.to_thread(_parse, body)


async def read_short_json(request: Request) -> Json:
    """Read a body that asks for no work, and so takes no place in the queue. An empty one is an empty object."""
    body = bytearray()
    async for block in request.stream():
        body += block
        if len(body) > MAX_SHORT_BYTES:
            raise RequestError(413, "request_too_large", "The body is too long. Send only the model's name.")
    return _parse(body) if body else {}


def _parse(body: bytearray) -> Json:
    if sum(map(body.count, b",[{")) > MAX_JSON_VALUES:
        message = f"The body has over {MAX_JSON_VALUES:,} commas and brackets. Send a shorter conversation."
        raise RequestError(413, "request_too_large", message)
    try:
        value = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The body is not valid JSON ({error}). Correct it.") from None
    if not isinstance(value, dict):
        raise InputError("The body is not a JSON object. Put its fields between { and }.")
    return value
