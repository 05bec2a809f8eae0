"""`vlm mcp`."""

import signal
from contextlib import closing
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from vlm_pipeline.errors import InputError
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.ui.server.settings import MEMORY_HELP


def mcp(
    model: ModelOptions,
    folders: Annotated[
        list[str] | None, typer.Argument(help="What may be read. Default: the current folder.", metavar="[FOLDER]...")
    ] = None,
    index: Annotated[Path | None, typer.Option(help="The index to search. Default: that of `vlm index`.")] = None,
    memory_limit: Annotated[float | None, typer.Option(min=0, metavar="GIB", help=MEMORY_HELP)] = None,
) -> None:
    """Offer ask, caption, extract, read and search to an agent. An MCP host starts this command, over stdio."""
    try:
        import_module("mcp.server.mcpserver")  # The SDK's first version lacks this too.
    except ImportError:
        raise InputError("`vlm mcp` needs the MCP SDK. In vlm's checkout, run `pip install '.[mcp]'`.") from None
    from vlm_pipeline.index import IndexReader
    from vlm_pipeline.models.resolver import resolve
    from vlm_pipeline.models.store.combinations import apply_saved
    from vlm_pipeline.pool import ModelPool, memory_limit_for
    from vlm_pipeline.tasks.search.index_file import index_path
    from vlm_pipeline.ui.mcp.calls import CallRunner
    from vlm_pipeline.ui.mcp.folders import AllowedFolders
    from vlm_pipeline.ui.mcp.tools import make_mcp_server
    from vlm_pipeline.ui.server.logs import log_to_stderr

    allowed = AllowedFolders(folders or ())
    resolve(apply_saved(model).model)  # A mistyped name fails now, where the user sees it, and not in an agent's call.
    log_to_stderr()
    # Otherwise Ctrl-C would wait for the SDK's next line of input. No call has anything to save.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    reader = IndexReader(index_path(index), model, accepts=allowed.allows)
    with (
        closing(reader),
        ModelPool(memory_limit=memory_limit_for(model, memory_limit)) as pool,
        closing(CallRunner(pool)) as calls,
    ):
        # The SDK points the process's own stdout at stderr, so no library can write into the protocol.
        make_mcp_server(allowed, calls, model, reader).run("stdio")
