"""The server's own flags."""

from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from vlm_pipeline.errors import InputError
from vlm_pipeline.options.fields import Options, option
from vlm_pipeline.options.generation import GenerationOptions

NO_TOKEN_LIMIT = 1_000_000  # more than any context holds
MEMORY_HELP = "GiB that loaded models may take. Default: half of this machine's memory."


@dataclass(frozen=True, kw_only=True)
class ServerOptions(Options):
    host: str = option("127.0.0.1", "Address to listen on. 0.0.0.0 lets other machines in.")
    port: int = option(8000, "Port to listen on; 0 picks a free one.", low=0, high=65535)
    api_key: str | None = option(None, "Require this bearer token. Default: $VLM_API_KEY.")
    alias: tuple[str, ...] = option((), "Also list the model under this name. Repeatable.")
    max_queue: int = option(64, "Requests that may wait; further ones get 429.", low=0)
    memory_limit: float | None = option(None, MEMORY_HELP, low=0, metavar="GIB")
    index: Path | None = option(None, "The index to search. Default: that of `vlm index`, for this machine alone.")
    allow_remote_images: bool = option(False, "Download images from public http(s) addresses.")
    allow_origin: tuple[str, ...] = option((), "Let web pages of this origin call the server. Repeatable.")
    allow_host: tuple[str, ...] = option((), "On loopback, also answer to this host name. Repeatable.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.api_key is not None and not (self.api_key and all("!" <= letter <= "~" for letter in self.api_key)):
            raise InputError("The API key is empty or cannot go in a header. Use ASCII letters, digits and signs.")
        self._store("alias", tuple(self.alias))
        self._store("allow_origin", tuple(map(_origin, self.allow_origin)))
        self._store("allow_host", tuple(map(host_name, self.allow_host)))
        if "" in self.allow_host:
            raise InputError("--allow-host takes a host name. Write it like vlm.example.org.")


@dataclass(frozen=True, kw_only=True)
class RequestDefaults(GenerationOptions):
    """How an answer is written where a request is silent. Clients that send no limit do not look for a cut."""

    max_new_tokens: int = option(
        NO_TOKEN_LIMIT, "For requests that set no limit. By default only a full context cuts an answer.", low=1
    )


def host_name(authority: str) -> str:
    """The name in a Host header, in lower case and without its port. Empty if there is none."""
    try:
        return "" if "/" in authority else (urlsplit(f"//{authority}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _origin(text: str) -> str:
    origin = text.lower().removesuffix("/")
    if origin != "*" and not host_name(origin.partition("://")[2]):
        raise InputError(f"--allow-origin cannot be {text!r}. Write it like http://localhost:3000, or * for any.")
    return origin
