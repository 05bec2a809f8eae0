"""Frames of a video file, decoded in a worker process."""

import os
import shutil
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO, NoReturn, TypeVar

import numpy as np

from vlm_pipeline.errors import ImageError, InputError
from vlm_pipeline.images import Rgb
from vlm_pipeline.images.isolation import isolated_stream
from vlm_pipeline.images.readers.containers import check_video
from vlm_pipeline.images.readers.pillow_formats import identify
from vlm_pipeline.images.sources import FileSource, is_url, name_of, open_file, shared_path, unreadable
from vlm_pipeline.images.suffixes import VIDEO_SUFFIXES
from vlm_pipeline.options.image import DEFAULT_FRAMES

T = TypeVar("T")
MAX_FRAMES = 256


@dataclass(frozen=True, eq=False)
class Frame:
    rgb: Rgb
    seconds: float  # from the start of the video


def read_video(source: str | os.PathLike[str] | bytes, frames: int = DEFAULT_FRAMES) -> list[Rgb]:
    """Read evenly spaced frames of a video, each as `read_image` gives a picture.

    Args:
        source: A video file, or its bytes.
        frames: How many frames to read. A very short video gives fewer.
    """
    if not isinstance(source, str | os.PathLike | bytes):
        raise unreadable("the video", f"it is a {type(source).__name__}. Give a path or bytes.")
    return [frame.rgb for frame in read_frames(source, frames)]


def read_frames(source: FileSource, count: int) -> Generator[Frame, None, None]:
    """The upright frame at the middle of each of `count` equal spans of time; fewer from a short video."""
    check_frame_count(count)
    yield from stream_video(source, _sample, count)


def read_frames_at(source: FileSource, times: list[float]) -> Generator[Frame, None, None]:
    """Yield the frames that are on show at these times, in order and each once."""
    return stream_video(source, _sample_at, times)


def read_frame(source: FileSource, seconds: float) -> Rgb:
    """Read the frame that has this time, as a scene gives it. The video may be cut off later on."""
    (frame,) = stream_video(source, _decode_at, [seconds], may_be_cut=True)
    return frame.rgb


def check_frame_count(count: int) -> None:
    if not isinstance(count, int | np.integer) or not 1 <= count <= MAX_FRAMES:
        raise InputError(f"[[frames]] cannot be {count}. Give a number from 1 to {MAX_FRAMES}.")


def stream_video(
    source: FileSource, function: Callable[..., Iterator[T]], *arguments: object, may_be_cut: bool = False
) -> Generator[T, None, None]:
    """Yield what `function(location, name, *arguments)` does in a worker, where it can use `video_frames`.

    A cut-off video raises an error that says where it ends, unless it `may_be_cut`.
    """
    name = "the video" if isinstance(source, bytes) else name_of(source)
    if is_url(source):
        raise unreadable(name, "videos are read from local files only. Download it first.")
    with BytesIO(source) if isinstance(source, bytes) else open_file(source) as file, ExitStack() as stack:
        if not file.seekable():
            raise unreadable(name, "a video cannot come through a pipe. Save it to a file first.")
        is_whole = check_video(file, name)
        path = shared_path(source, file)
        if path is None:
            path = str(Path(stack.enter_context(TemporaryDirectory(prefix="vlm-video-")), "video"))
            file.seek(0)
            with Path(path).open("wb") as copy:
                shutil.copyfileobj(file, copy)
        if not (is_whole or may_be_cut):
            function, arguments = _refuse_cut_off, ()
        yield from isolated_stream(name, _in_worker, path, name, function, *arguments)


def is_video(source: Path | bytes) -> bool:
    """Judge by content. The name only decides which error a damaged file gets."""
    if _passes(identify, source):
        return False
    return _passes(check_video, source) or (isinstance(source, Path) and source.suffix.lower() in VIDEO_SUFFIXES)


def _passes(check: Callable[[BinaryIO, str], object], source: Path | bytes) -> bool:
    with BytesIO(source) if isinstance(source, bytes) else open_file(source) as file:
        try:
            check(file, "the file")
        except ImageError:
            return False
    return True


def _in_worker(
    path: str, name: str, function: Callable[..., Iterator[T]], *arguments: object
) -> Generator[T, None, None]:
    """The path is absolute, so FFmpeg cannot take it for a protocol. OpenCV takes only UTF-8 names."""
    with open_file(path) as file:
        location = path if path.isprintable() or os.name == "nt" else f"/dev/fd/{file.fileno()}"
        yield from function(location, name, *arguments)


def _sample(location: str, name: str, count: int) -> Iterator[Frame]:
    from vlm_pipeline.images.readers.video_frames import sample_frames  # only the worker needs OpenCV

    return sample_frames(location, name, count)


def _sample_at(location: str, name: str, times: list[float]) -> Iterator[Frame]:
    from vlm_pipeline.images.readers.video_frames import frames_on_show

    return frames_on_show(location, name, times)


def _decode_at(location: str, name: str, times: list[float]) -> Iterator[Frame]:
    from vlm_pipeline.images.readers.video_frames import decode_frames

    return decode_frames(location, name, times)


def _refuse_cut_off(location: str, name: str) -> NoReturn:
    from vlm_pipeline.images.readers.video_scan import VideoScan

    raise VideoScan(location, name).cut_off()
