"""Images as requests carry them. Only bytes leave this module: to the readers, a string is a path."""

import asyncio
import base64
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import unquote

from vlm_pipeline.errors import ImageError, InputError
from vlm_pipeline.images.download import download
from vlm_pipeline.images.sources import is_url
from vlm_pipeline.options.image import Detail
from vlm_pipeline.ui.server.guard import public_addresses
from vlm_pipeline.ui.server.service import AdmittedRequest

MAX_IMAGES = 128  # in one request; each page of a document counts
DOWNLOAD_SECONDS = 20.0  # for all of a request's links together


@dataclass(frozen=True, eq=False)
class Picture:
    given: str  # a data URI, bare base64 or a link
    detail: Detail | None = None  # None is the server's
    is_video: bool = False


async def load_files(pictures: Sequence[Picture], admitted: AdmittedRequest) -> dict[Picture, bytes]:
    check_image_count(len(pictures))
    deadline = asyncio.get_running_loop().time() + DOWNLOAD_SECONDS
    files = {}
    for number, picture in enumerate(pictures, 1):
        with numbered(number):
            if is_url(picture.given):
                files[picture] = await _download(picture.given, admitted, deadline)
            else:
                files[picture] = await asyncio.to_thread(_decode, picture.given)
    return files


def check_image_count(count: int) -> None:
    if count > MAX_IMAGES:
        raise InputError(f"The request has {count} images and pages, over the limit of {MAX_IMAGES}. Send fewer.")


@contextmanager
def numbered(number: int) -> Iterator[None]:
    """Say which of the request's images an error is about."""
    try:
        yield
    except ImageError as error:
        raise ImageError(f"Image {number}: {error.template}") from None


async def _download(link: str, admitted: AdmittedRequest, deadline: float) -> bytes:
    if not admitted.service.options.allow_remote_images:
        raise ImageError("Links are off. Send a data URI, or start the server with --allow-remote-images.")
    try:
        async with asyncio.timeout_at(deadline):
            return await download(link, admitted.hold, public_addresses)
    except TimeoutError:
        raise ImageError(f"The downloads took over {DOWNLOAD_SECONDS:g} s. Send a data URI.") from None


def _decode(given: str) -> bytes:
    """Also takes base64 that is wrapped, unpadded, URL-safe or percent-encoded."""
    text = unquote(given.partition(",")[2]) if given[:5].lower() == "data:" else given
    try:
        letters = text.encode("ascii").translate(None, b" \t\r\n").rstrip(b"=")
        return base64.b64decode(letters + b"=" * (-len(letters) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise ImageError("It is not base64, and the server reads no paths. Send the file as a data URI.") from None
