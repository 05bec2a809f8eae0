"""`vlm serve`."""

import os
import signal
import sys
from contextlib import closing
from dataclasses import replace

import typer

from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.ui.cli.console import open_pipeline, say
from vlm_pipeline.ui.cli.groups import expand_options
from vlm_pipeline.ui.server.settings import ServerOptions

app = typer.Typer()


@app.command()
@expand_options
def serve(
    options: ServerOptions, model: ModelOptions, image_options: ImageOptions, generation: GenerationOptions
) -> None:
    """Serve an OpenAI- and Ollama-compatible API. Image and generation flags are the defaults for requests."""
    import logging

    from vlm_pipeline.ui.server.app import bind, is_loopback, make_server, url_of
    from vlm_pipeline.ui.server.failures import log
    from vlm_pipeline.ui.server.service import Service

    options = replace(options, api_key=options.api_key or os.environ.get("VLM_API_KEY") or None)
    logging.basicConfig(format="%(asctime)s %(message)s")
    log.setLevel(logging.INFO)
    # uvicorn passes the signal on once it has stopped; by default that would skip closing the model.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with bind(options) as listener:
        if not is_loopback(listener) and options.api_key is None:
            say(f"Warning: anyone who can reach {url_of(listener)} can use this server. Add --api-key.")
        with (
            open_pipeline(model) as pipeline,
            closing(Service(pipeline, options, image_options, generation)) as service,
        ):
            server = make_server(service, is_loopback(listener))
            listener.listen()
            say(f"Serving {service.name} at {url_of(listener)} (OpenAI clients: {url_of(listener)}/v1)")
            server.run([listener])
