"""The entry point: gathers the commands, and turns errors into one line and an exit status."""

import atexit
import gc
import io
import os
import pkgutil
import sys
from typing import Annotated

import typer

from vlm_pipeline import __version__
from vlm_pipeline.errors import InputError, VlmError, template_of
from vlm_pipeline.ui.cli.command_table import COMMANDS
from vlm_pipeline.ui.cli.console import print_notices, say
from vlm_pipeline.ui.cli.groups import expand_options
from vlm_pipeline.ui.cli.help import HelpfulCommand, HelpfulGroup

_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000  # at Python's 700, collecting takes a tenth of a short command


def build_app(command: str = "") -> typer.Typer:
    """Gather the commands. Their flags take long to build, so if one is named, the others are left out."""
    app = typer.Typer(cls=HelpfulGroup, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_root)
    for name in [command] if command in COMMANDS else COMMANDS:
        function = pkgutil.resolve_name(f"vlm_pipeline.ui.cli.commands.{COMMANDS[name].function}")
        app.command(name, cls=HelpfulCommand)(expand_options(function))
    return app


def _print_version(asked: bool) -> None:
    if asked:
        print(f"vlm {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Answer questions about images, on this machine."""


def main() -> None:
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # or the interpreter looks through every object once more as it ends
    # NumPy's idle threads would otherwise spin for a tenth of a second, against the model's.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    print_notices()
    try:
        build_app("".join(sys.argv[1:2]))(prog_name="vlm")
    except KeyboardInterrupt:
        sys.exit(130)
    except (VlmError, OSError, MemoryError) as error:
        if os.environ.get("VLM_DEBUG"):
            raise
        say(f"Error: {' '.join(template_of(error).split()) or 'Out of memory. Use a smaller model or input.'}")
        sys.exit(2 if isinstance(error, InputError) else 1)
