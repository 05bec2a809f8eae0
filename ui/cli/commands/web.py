"""`vlm ui`."""

import signal
import sys
from typing import Annotated

import typer

from vlm_pipeline.errors import InputError
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.ui.cli.console import say
from vlm_pipeline.ui.cli.groups import expand_options
from vlm_pipeline.ui.server.settings import ServerOptions

app = typer.Typer()


@app.command()
@expand_options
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
) -> None:
    """Chat and caption in a web page. Image and generation flags become its initial settings."""
    login = None if auth is None else _login(auth)
    from vlm_pipeline.ui.server.app import bind, is_loopback, url_of
    from vlm_pipeline.ui.web.models import ModelHost
    from vlm_pipeline.ui.web.server import PageServer
    from vlm_pipeline.ui.web.settings import PageSettings

    initial = PageSettings(model=model.model, image_options=image_options, generation=generation, system=system)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # by default it would leave the uploads behind
    with bind(ServerOptions(host=host, port=port)) as listener:
        if not is_loopback(listener) and not login:
            say(f"Warning: anyone who can reach {url_of(listener)} can use this page. Add --auth user:password.")
        listener.listen()
        say(f"Open {url_of(listener)} in a browser. Ctrl-C stops the server.")
        PageServer(ModelHost(model), initial, listener, login).serve_page()


def _login(auth: str) -> tuple[str, str]:
    user, _, password = auth.partition(":")
    if not user or not password:
        raise InputError("--auth takes a name and a password. Write it as user:password.")
    return user, password
