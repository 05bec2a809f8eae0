"""The entry point: gathers the commands, and turns errors into one line and an exit status."""

import importlib
import io
import os
import pkgutil
import sys
from typing import Annotated

import typer

from vlm_pipeline import __version__
from vlm_pipeline.errors import InputError, VlmError, template_of
from vlm_pipeline.ui.cli import commands
from vlm_pipeline.ui.cli.console import say

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)
for _module in pkgutil.iter_modules(commands.__path__):
    app.add_typer(importlib.import_module(f"{commands.__name__}.{_module.name}").app)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"vlm {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Answer questions about images, on this machine."""


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        app(prog_name="vlm")
    except KeyboardInterrupt:
        sys.exit(130)
    except (VlmError, OSError, MemoryError) as error:
        if os.environ.get("VLM_DEBUG"):
            raise
        say(f"Error: {' '.join(template_of(error).split()) or 'Out of memory. Use a smaller model or input.'}")
        sys.exit(2 if isinstance(error, InputError) else 1)
