"""Paths, URLs and bytes as seekable streams, within limits of size and time."""

import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, TypeAlias

from vlm_pipeline.errors import ImageError
from vlm_pipeline.storage.paths import expand_home

FileSource: TypeAlias = str | os.PathLike[str] | bytes

MAX_FILE_BYTES = 1 << 30
MAX_DOWNLOAD_BYTES = 128 << 20
DOWNLOAD_SECONDS = 60.0


def is_url(source: object) -> bool:
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


def name_of(source: object) -> str:
    """What an error message calls the source, always on one line."""
    if not isinstance(source, str | os.PathLike):
        return "the image"
    name = os.fsdecode(source)
    if len(name) > 300:
        name = f"{name[:100]}...{name[-100:]}"
    return name if name and name.isprintable() else repr(name)


def unreadable(name: str, cause_and_remedy: str) -> ImageError:
    return ImageError(f"Cannot read {name}: {cause_and_remedy}")


@contextmanager
def open_source(source: FileSource) -> Iterator[BinaryIO]:
    """A URL or a pipe is read once, into memory. A file stays on disk."""
    name = name_of(source)
    with _open(source, name) as stream:
        size = stream_size(stream)
        if size == 0:
            raise unreadable(name, "it is empty. Copy or download it again.")
        if size > MAX_FILE_BYTES:
            raise _too_large(name, MAX_FILE_BYTES)
        yield stream


def stream_size(stream: BinaryIO) -> int:
    position = stream.tell()
    size = stream.seek(0, os.SEEK_END)
    stream.seek(position)
    return size


def shared_path(source: FileSource, stream: BinaryIO) -> str | None:
    """A name by which another process can open the stream's file. A download, a pipe or a deleted file has none."""
    if isinstance(stream, io.BytesIO) or isinstance(source, bytes):
        return None
    with suppress(OSError):
        path = os.path.realpath(expand_home(source))
        if not path.startswith("/dev/fd/") and os.path.samestat(os.stat(path), os.fstat(stream.fileno())):  # noqa: PTH116
            return path
    return None


def open_file(path: str | os.PathLike[str]) -> io.BufferedReader:
    name = name_of(path)
    try:
        return expand_home(path).open("rb")
    except FileNotFoundError:
        raise unreadable(name, "there is no such file. Check the path.") from None
    except OSError as error:
        if os.path.isdir(expand_home(path)):  # noqa: PTH112 (which never raises). Windows only says "access denied"
            raise unreadable(name, "it is a folder. Name a file in it.") from None
        raise unreadable(name, f"{error.strerror}. Check the path and its permissions.") from None
    except ValueError:  # a NUL in the path
        raise unreadable(name, "it is not a valid path. Check the path.") from None


def _open(source: FileSource, name: str) -> BinaryIO:
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if not isinstance(source, str | os.PathLike):
        raise unreadable(name, f"it is a {type(source).__name__}. Give a path, a URL, bytes, a PIL image or an array.")
    if is_url(source):
        return _download(str(source), name)
    file = open_file(source)
    if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        return file
    with file:
        return io.BytesIO(file.read(MAX_FILE_BYTES + 1))


def _download(url: str, name: str) -> BinaryIO:
    import asyncio  # these are slow to import
    from concurrent.futures import ThreadPoolExecutor

    from vlm_pipeline.images.download import download

    size = 0

    def hold(more: int) -> None:
        nonlocal size
        if (size := size + more) > MAX_DOWNLOAD_BYTES:
            raise _too_large(name, MAX_DOWNLOAD_BYTES)

    pool = ThreadPoolExecutor(1)  # the caller's thread may be running an event loop of its own
    try:
        fetching = pool.submit(asyncio.run, asyncio.wait_for(download(url, hold), DOWNLOAD_SECONDS))
        return io.BytesIO(fetching.result(DOWNLOAD_SECONDS))
    except TimeoutError:
        raise unreadable(name, f"the download took over {DOWNLOAD_SECONDS:g} s. Save it to a file first.") from None
    finally:
        pool.shutdown(wait=False)


def _too_large(name: str, limit: int) -> ImageError:
    return unreadable(name, f"it is over the limit of {limit >> 20} MB. Shrink or split it.")
