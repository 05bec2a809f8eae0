"""`vlm serve` and `vlm ui`."""

import os
import signal
import socket
import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from vlm_pipeline.errors import InputError
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.ui.cli.console import say
from vlm_pipeline.ui.server.settings import RequestDefaults, ServerOptions


def serve(
    options: ServerOptions, model: ModelOptions, image_options: ImageOptions, generation: RequestDefaults
) -> None:
    """Serve OpenAI's and Ollama's clients. Image and generation flags are the defaults for requests."""
    from vlm_pipeline.pool import ModelPool, memory_limit_for
    from vlm_pipeline.ui.server.app import is_loopback, make_server, shared_index, url_of
    from vlm_pipeline.ui.server.logs import log_to_stderr
    from vlm_pipeline.ui.server.service import Service

    options = replace(options, api_key=options.api_key or os.environ.get("VLM_API_KEY") or None)
    log_to_stderr()
    limit = memory_limit_for(model, options.memory_limit)
    with ExitStack() as stack:
        listener = stack.enter_context(_listener(options, None if options.api_key else "--api-key"))
        index = shared_index(options, model, is_loopback(listener))
        pool = stack.enter_context(ModelPool(memory_limit=limit))
        service = stack.enter_context(closing(Service(pool, model, options, image_options, generation, index)))
        server = make_server(service, is_loopback(listener))
        listener.listen()
        url = url_of(listener)
        say(f"Serving {service.menu.default.name} at {url} (OpenAI clients: {url}/v1)")
        say(f"Other stored models load on request, within {limit / (1 << 30):.1f} GiB.")
        server.run([listener])


def ui(
    model: ModelOptions,
    image_options: ImageOptions,
    generation: GenerationOptions,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port; 0 takes a free one.")] = 7860,
    auth: Annotated[
        str | None, typer.Option(metavar="USER:PASSWORD", envvar="VLM_UI_AUTH", help="Ask visitors to log in.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    index: Annotated[
        Path | None, typer.Option(help="The index to search. Default: that of `vlm index`, on loopback.")
    ] = None,
) -> None:
    """Chat, caption, extract, read and search in a web page. Image and generation flags become its settings."""
    login = None if auth is None else _login(auth)
    from vlm_pipeline.tasks.search.index_file import index_path
    from vlm_pipeline.ui.server.app import is_loopback, url_of
    from vlm_pipeline.ui.server.logs import log_to_stderr
    from vlm_pipeline.ui.web.server import PageServer
    from vlm_pipeline.ui.web.settings import Site

    log_to_stderr()
    flags = image_options.changed() | generation.changed() | ({"system": system} if system else {})
    with _listener(ServerOptions(host=host, port=port), None if login else "--auth user:password") as listener:
        listener.listen()
        say(f"Open {url_of(listener)} in a browser. Ctrl-C stops the server.")
        # Other machines see the owner's photos only if that was asked for.
        shared = index_path(index) if index or is_loopback(listener) else None
        PageServer(Site(model, flags, shared), listener, login).serve_page()


def _listener(options: ServerOptions, missing_secret: str | None) -> socket.socket:
    from vlm_pipeline.ui.server.app import bind, is_loopback, url_of

    # uvicorn passes the signal on once it has stopped. By default that would leave the model and the uploads behind.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    listener = bind(options)
    if missing_secret and not is_loopback(listener):
        say(f"Warning: anyone who can reach {url_of(listener)} can use this server. Add {missing_secret}.")
    return listener


def _login(auth: str) -> tuple[str, str]:
    user, _, password = auth.partition(":")
    if not user or not password:
        raise InputError("--auth takes a name and a password. Write it as user:password.")
    return user, password
