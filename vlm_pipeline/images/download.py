"""Files by URL."""

import ssl
from collections.abc import Awaitable, Callable
from functools import cache

import httpx

from vlm_pipeline.errors import VlmError
from vlm_pipeline.images.sources import name_of, unreadable

MAX_REDIRECTS = 10
Hold = Callable[[int], None]  # is told the size of each block, and raises when that is too much
Guard = Callable[[httpx.URL, str], Awaitable[list[str]]]  # the addresses that may be used for a URL


async def download(link: str, hold: Hold, guard: Guard | None = None) -> bytes:
    """The caller limits the time."""
    name = name_of(link)
    try:
        url = httpx.URL(link)
        for _ in range(MAX_REDIRECTS + 1):
            if url.scheme not in ("http", "https") or not url.host or (url.port or 0) not in range(1 << 16):
                raise unreadable(name, "it does not lead to an http or https address. Check the address.")
            if isinstance(result := await _get(url, await guard(url, name) if guard else [], hold, name), bytes):
                return result
            url = result
    except VlmError:
        raise
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
        cause = " ".join(str(error).split())[:120] or type(error).__name__
        raise unreadable(name, f"the download failed ({cause}). Check the address and the network.") from None
    raise unreadable(name, f"it redirects more than {MAX_REDIRECTS} times. Give the final address.")


async def _get(url: httpx.URL, addresses: list[str], hold: Hold, name: str) -> bytes | httpx.URL:
    """The file, or where it has moved. Connects to a checked address, so a second look-up cannot change it."""
    headers = {"Host": url.netloc.decode(), "User-Agent": "vlm-pipeline", "Accept-Encoding": "identity"}
    # A proxy from the environment would do its own look-up.
    client = httpx.AsyncClient(verify=_tls(), trust_env=not addresses, timeout=None, headers=headers)
    pinned = url.copy_with(host=addresses[0]) if addresses else url
    try:
        async with client, client.stream("GET", pinned, extensions={"sni_hostname": url.raw_host.decode()}) as response:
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
        if len(addresses) < 2:
            raise
        return await _get(url, addresses[1:], hold, name)


@cache
def _tls() -> ssl.SSLContext:
    context = httpx.create_ssl_context()
    context.load_default_certs()  # a company's own authority is only in the system's store
    return context
