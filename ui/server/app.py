"""The routes and guards as one application, and the socket that it is served on."""

import ipaddress
import os
import socket
from functools import cache

import uvicorn
from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import PlainTextResponse, Response

from vlm_pipeline.errors import InputError, VlmError
from vlm_pipeline.index import IndexReader
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.tasks.search.index_file import index_path
from vlm_pipeline.ui.server.failures import Json, RequestError
from vlm_pipeline.ui.server.guard import OPEN_PATHS, Guard
from vlm_pipeline.ui.server.lifecycle import ModelResponse, ModelRoute
from vlm_pipeline.ui.server.openapi import openapi_document
from vlm_pipeline.ui.server.protocols import (
    documents,
    embeddings,
    llama_cpp,
    ollama,
    openai_chat,
    openai_completions,
    openai_responses,
    search,
)
from vlm_pipeline.ui.server.service import Service
from vlm_pipeline.ui.server.settings import ServerOptions

SHUTDOWN_SECONDS = 5  # for running answers to finish; `docker stop` waits 10
KEEP_ALIVE_SECONDS = 75  # longer than clients keep theirs, so that none reuses a connection as it closes

_OPENAI_ROUTES = [openai_chat.ROUTE, openai_completions.ROUTE, openai_responses.ROUTE]
_MODEL_ROUTES = [*_OPENAI_ROUTES, *ollama.ROUTES, *embeddings.ROUTES, *documents.ROUTES, search.ROUTE]


def bind(options: ServerOptions) -> socket.socket:
    """Not yet listening: clients are refused, rather than left hanging, while the model loads."""
    listener = None
    try:
        found = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0])  # IPv4 first
        listener = socket.socket(family, kind, protocol)
        if os.name == "posix":  # on Windows it would share a port that is in use
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        cause = getattr(error, "strerror", error)
        raise InputError(
            f"Cannot listen on {options.host}:{options.port} ({cause}). Change --host or --port."
        ) from None
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def shared_index(options: ServerOptions, model: ModelOptions, on_loopback: bool) -> IndexReader | None:
    """Return the index that clients may search. Other machines and web pages see one only if that was asked for."""
    index = IndexReader(index_path(options.index), model)
    if options.index:
        index.model_options()  # A wrong file fails now, not on each request.
    is_private = on_loopback and not (options.allow_host or options.allow_origin)
    return index if options.index or is_private else None


def make_server(service: Service, on_loopback: bool) -> uvicorn.Server:
    config = uvicorn.Config(
        _make_app(service, on_loopback),
        log_config=None,
        log_level="warning",
        lifespan="off",
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    return uvicorn.Server(config)


def _make_app(service: Service, on_loopback: bool) -> FastAPI:
    # FastAPI's documentation pages load their scripts from the internet.
    app = FastAPI(openapi_url=None, exception_handlers={HTTPException: _no_such_route, VlmError: _refusal})
    app.include_router(openai_chat.routes(service), prefix="/v1")
    app.include_router(openai_chat.routes(service), include_in_schema=False)
    app.include_router(ollama.routes(service), prefix="/api")
    app.include_router(llama_cpp.routes(service))
    for route in _MODEL_ROUTES:
        _add_model_route(app, service, route)
    for route in _OPENAI_ROUTES:  # A base URL is as often given without /v1 as with it.
        _add_model_route(app, service, route._replace(path=route.path.removeprefix("/v1")), is_listed=False)

    async def health() -> Json:
        return {"status": "ok"}

    for path in OPEN_PATHS:
        app.add_api_route(path, health)
        app.add_api_route(path, health, methods=["HEAD"], include_in_schema=False)

    @app.get("/openapi.json", include_in_schema=False)
    @cache
    def openapi() -> Json:
        bodies = {route.path: route.body for route in _MODEL_ROUTES} | {"/api/show": ollama.ShowRequest}
        return openapi_document(app, bodies, needs_key=service.options.api_key is not None)

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    app.add_middleware(Guard, options=service.options, on_loopback=on_loopback)
    if origins := service.options.allow_origin:  # outermost, since a preflight request carries no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )
    return app


def _add_model_route(app: FastAPI, service: Service, route: ModelRoute, is_listed: bool = True) -> None:
    name, description = route.handler.__name__.lstrip("_"), route.handler.__doc__

    @app.post(route.path, name=name, description=description, response_model=route.reply, include_in_schema=is_listed)
    async def respond() -> Response:
        return ModelResponse(service, route.handler)


async def _refusal(request: Request, error: VlmError) -> Response:
    return RequestError.of(error).response(request.scope["path"])


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    path = request.scope["path"]
    message = (
        f"There is no {request.method} {path[:100]}. /openapi.json lists the routes, such as POST "
        "/v1/chat/completions. To add a model, run `vlm pull` on the server."
    )
    return RequestError(error.status_code, "no_such_route", message, error.headers).response(path)
