"""Images by URL, from public addresses only."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from functools import cache
from ipaddress import IPv6Address, ip_address

import httpx

from vlm_pipeline.errors import ImageError
from vlm_pipeline.images.sources import name_of, unreadable

MAX_REDIRECTS = 5


async def download(link: str, hold: Callable[[int], None]) -> bytes:
    """`hold` is told the size of each block, and raises when that is too much. The caller limits the time."""
    name = name_of(link)
    try:
        url = httpx.URL(link)
        for _ in range(MAX_REDIRECTS + 1):
            result = await _get(url, await _public_addresses(url, name), hold, name)
            if isinstance(result, bytes):
                return result
            url = result
    except ImageError:
        raise
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
        raise unreadable(name, f"the download failed ({type(error).__name__}). Check the address.") from None
    raise unreadable(name, f"it redirects more than {MAX_REDIRECTS} times. Give the final address.")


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


async def _public_addresses(url: httpx.URL, name: str) -> list[str]:
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) not in range(1 << 16):
        raise unreadable(name, "it does not lead to an http or https address. Send the image as a data URI.")
    addresses = await resolve(url.raw_host.decode())
    if not all(map(is_public, addresses)):
        raise unreadable(name, "it leads to a private address. Send the image as a data URI.")
    return addresses


async def _get(url: httpx.URL, addresses: list[str], hold: Callable[[int], None], name: str) -> bytes | httpx.URL:
    """The file, or where it has moved. Connects to a checked address, so a second look-up cannot change it."""
    headers = {"Host": url.netloc.decode(), "User-Agent": "vlm-pipeline", "Accept-Encoding": "identity"}
    # A proxy from the environment would do its own look-up.
    client = httpx.AsyncClient(verify=_tls(), trust_env=False, timeout=None, headers=headers)
    pinned, named = url.copy_with(host=addresses[0]), {"sni_hostname": url.raw_host.decode()}
    try:
        async with client, client.stream("GET", pinned, extensions=named) as response:
            if response.has_redirect_location:
                return url.join(response.headers["location"])
            if response.status_code != 200:
                raise unreadable(name, f"the server answered {response.status_code}. Check the address.")
            blocks = []
            async for block in response.aiter_raw():
                hold(len(block))
                blocks.append(block)
            return b"".join(blocks)
    except httpx.ConnectError:
        if len(addresses) == 1:
            raise
        return await _get(url, addresses[1:], hold, name)


@cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()
