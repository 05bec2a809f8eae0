"""Who may call the server, and which addresses the links in requests may lead to."""

import asyncio
import secrets
import socket
from ipaddress import IPv6Address, ip_address

import httpx
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from vlm_pipeline.images.sources import unreadable
from vlm_pipeline.ui.server.failures import RequestError
from vlm_pipeline.ui.server.settings import ServerOptions, host_name

OPEN_PATHS = ("/", "/health", "/readyz")
# Nobody can point these at this machine through public DNS.
LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")


class Guard:
    def __init__(self, app: ASGIApp, options: ServerOptions, on_loopback: bool) -> None:
        self._app, self._options, self._on_loopback = app, options, on_loopback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            try:
                self._check_host(host_name(headers.get("host", "localhost")))
                self._check_origin(headers.get("origin"))
                if scope["path"] not in OPEN_PATHS:
                    self._check_key(headers.get("authorization", ""))
            except RequestError as error:
                app = error.response(scope["path"])
        await app(scope, receive, send)

    def _check_host(self, name: str) -> None:
        """A page that rebinds its own domain to 127.0.0.1 still sends that domain as the host."""
        known = name in (*LOCAL_NAMES, *self._options.allow_host) or name.endswith(".localhost")
        if self._on_loopback and not known and not _is_address(name):
            message = f"This server does not answer to the host name {name[:100]!r}. Start it with --allow-host."
            raise RequestError(403, "host_not_allowed", message)

    def _check_origin(self, origin: str | None) -> None:
        """CORS alone would only hide the reply. The server has no pages, so every origin is a foreign one."""
        if origin is not None and not {"*", origin.lower()} & set(self._options.allow_origin):
            message = f"Pages of {origin[:100]!r} may not call this server. Start it with --allow-origin."
            raise RequestError(403, "origin_not_allowed", message)

    def _check_key(self, authorization: str) -> None:
        if self._options.api_key is None:
            return
        scheme, _, key = authorization.partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(
            key.strip().encode(), self._options.api_key.encode()
        ):
            message = "The API key is missing or wrong. Send it as the header `Authorization: Bearer KEY`."
            raise RequestError(401, "invalid_api_key", message, {"WWW-Authenticate": "Bearer"})


def _is_address(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return False
    return True


def is_public(text: str) -> bool:
    address = ip_address(text)
    # These forms of IPv6 can carry a private IPv4 address; NAT64 counts as reserved.
    if isinstance(address, IPv6Address) and (
        address.ipv4_mapped or address.sixtofour or address.teredo or address.is_site_local
    ):
        return False
    return address.is_global and not address.is_multicast and not address.is_reserved


async def resolve(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


async def public_addresses(url: httpx.URL, name: str) -> list[str]:
    addresses = await resolve(url.raw_host.decode())
    if not all(map(is_public, addresses)):
        raise unreadable(name, "it leads to a private address. Send the image as a data URI.")
    return addresses
