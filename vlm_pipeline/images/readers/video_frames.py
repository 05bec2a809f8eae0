"""Decodes a video with OpenCV. Call it through `video.stream_video`, which runs it in a worker process."""

import ctypes
import math
import os
import sys
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Literal, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.images.pixels import with_square_pixels
from vlm_pipeline.images.readers.pillow_formats import check_size
from vlm_pipeline.images.readers.video import Frame
from vlm_pipeline.images.sources import unreadable
from vlm_pipeline.runtime.worker_loop import report_progress

Times = NDArray[np.float64]  # Seconds, in order.

MAX_FILE_FRAMES = 5_000_000  # a day at 50 frames a second

SEEK_BEYOND_SECONDS = 3  # a nearer frame is reached sooner by decoding up to it
TOLERANCE_SECONDS = 0.001
MAX_HIDDEN_FRAMES = 300  # more than the usual distance between key frames
_FFMPEG_LOG_LEVEL = "OPENCV_FFMPEG_LOGLEVEL"  # OpenCV's only switch, read at first use
_FFMPEG_OPTIONS = "OPENCV_FFMPEG_CAPTURE_OPTIONS"  # read whenever a video is opened
_PACKET = np.dtype([("time", np.float64), ("is_key", bool), ("size", np.uint32)])

# The frames that the decoder leaves out, by FFmpeg's names: none, those that no other is built on, or all but keys.
Discard = Literal["default", "nonref", "nonkey"]


class Packets(NamedTuple):
    """What is known of a video before it is decoded."""

    times: Times  # Of all frames.
    key_times: NDArray[np.float64]  # In the file's order.
    gap_bytes: NDArray[np.int64]  # Of the frames between each key frame and the next.
    pixels_per_second: float


def sample_frames(location: str, name: str, count: int) -> Iterator[Frame]:
    return decode_frames(location, name, _choose_times(_frame_times(location, name), count))


def frames_on_show(location: str, name: str, moments: list[float]) -> Iterator[Frame]:
    return decode_frames(location, name, _times_on_show(_frame_times(location, name), moments))


def decode_frames(location: str, name: str, times: list[float]) -> Iterator[Frame]:
    """Yield the frames that have these times, which are in order."""
    # Seeking assumes a steady frame rate and an index. Where it misses, aim earlier, and at last decode from the start.
    for lead in (1, 15, None):
        for frame in _decode(location, times, lead, name):
            times = _later_than(frame, times)
            yield frame
        if not times:
            return
    raise unreadable(name, f"it cannot be decoded at {times[0]:.1f} s. Export it again as H.264 MP4.")


def _frame_times(location: str, name: str) -> Times:
    """A clip trimmed without re-encoding starts with packets that are never shown, so align the ends."""
    packets = read_packets(location, name).times
    earliest_end = packets[-MAX_HIDDEN_FRAMES:][0]
    for start in (packets[-1] - 1, earliest_end, 0):
        if (end := _last_time(location, start, name)) >= earliest_end:
            shifted: Times = packets - max(0, packets[-1] - end)
            return shifted[shifted > -TOLERANCE_SECONDS]
    raise unreadable(name, "it cannot be decoded to its end. Export it again as H.264 MP4.")


def read_packets(location: str, name: str) -> Packets:
    """Decodes nothing. The frame count in a header is often missing or an estimate."""
    with open_capture(location, name) as capture:
        frame_pixels = capture.get(cv2.CAP_PROP_FRAME_WIDTH) * capture.get(cv2.CAP_PROP_FRAME_HEIGHT)
        pixel_rate = frame_pixels * capture.get(cv2.CAP_PROP_FPS)
        capture.set(cv2.CAP_PROP_FORMAT, -1)
        table = np.fromiter(islice(_remaining_packets(capture), MAX_FILE_FRAMES + 1), _PACKET)
    if not len(table):
        raise unreadable(name, "it has no frames. Export it again.")
    if len(table) > MAX_FILE_FRAMES:
        raise unreadable(name, f"it is over the limit of {MAX_FILE_FRAMES:,} frames. Split it.")
    keys = np.flatnonzero(table["is_key"])
    bytes_so_far = np.cumsum(table["size"] * ~table["is_key"], dtype=np.int64)
    return Packets(np.unique(table["time"]), table["time"][keys], np.diff(bytes_so_far[keys]), pixel_rate)


def _remaining_packets(capture: cv2.VideoCapture) -> Iterator[tuple[float, bool, int]]:
    for seconds in remaining_times(capture):
        is_read, packet = capture.retrieve()
        yield seconds, bool(capture.get(cv2.CAP_PROP_LRF_HAS_KEY_FRAME)), packet.size if is_read else 0


def _last_time(location: str, start: float, name: str) -> float:
    with open_capture(location, name) as capture:
        if start > 0:
            capture.set(cv2.CAP_PROP_POS_MSEC, 1000 * start)
        return max(remaining_times(capture), default=-math.inf)


def _choose_times(times: Times, count: int) -> list[float]:
    if len(times) <= count:
        return list(map(float, times))
    duration = (times[-1] - times[0]) * len(times) / (len(times) - 1)
    return _times_on_show(times, [times[0] + duration * (span + 0.5) / count for span in range(count)])


def _times_on_show(times: Times, moments: list[float]) -> list[float]:
    places = np.searchsorted(times, np.array(moments) + TOLERANCE_SECONDS, "right") - 1
    return sorted({float(times[max(place, 0)]) for place in places})


def _decode(location: str, times: list[float], lead: float | None, name: str) -> Iterator[Frame]:
    """Seeks to `lead` seconds before each time, if that is given. Ends early at the first that it cannot reach."""
    with open_capture(location, name) as capture:
        while times:
            time = times[0]
            if lead and time - lead - _seconds(capture) > SEEK_BEYOND_SECONDS:
                capture.set(cv2.CAP_PROP_POS_MSEC, 1000 * (time - lead))
            reached = any(now >= time - TOLERANCE_SECONDS for now in remaining_times(capture))
            if not reached or (lead and _seconds(capture) > time + TOLERANCE_SECONDS):
                return
            decoded, bgr = capture.retrieve()
            if not decoded:
                return
            rgb = with_square_pixels(np.asarray(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB), np.uint8), _pixel_aspect(capture))
            frame = Frame(rgb, _seconds(capture))
            times = _later_than(frame, times)
            yield frame


def _pixel_aspect(capture: cv2.VideoCapture) -> float:
    across, down = capture.get(cv2.CAP_PROP_SAR_NUM), capture.get(cv2.CAP_PROP_SAR_DEN)
    if across <= 0 or down <= 0:
        return 1
    return down / across if capture.get(cv2.CAP_PROP_ORIENTATION_META) % 180 else across / down


def _later_than(frame: Frame, times: list[float]) -> list[float]:
    return times[bisect_right(times, frame.seconds + TOLERANCE_SECONDS) :]


def remaining_times(capture: cv2.VideoCapture) -> Iterator[float]:
    """Steps through the frames; the capture holds the one whose time was yielded last."""
    while capture.grab():
        report_progress()
        yield _seconds(capture)


def _seconds(capture: cv2.VideoCapture) -> float:
    return capture.get(cv2.CAP_PROP_POS_MSEC) / 1000


@contextmanager
def open_capture(location: str, name: str, discard: Discard = "default") -> Iterator[cv2.VideoCapture]:
    _set_for_ffmpeg(_FFMPEG_LOG_LEVEL, os.environ.get(_FFMPEG_LOG_LEVEL, "-8"))  # quiet
    _set_for_ffmpeg(_FFMPEG_OPTIONS, f"avdiscard;{discard}")
    level = cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    try:
        capture = cv2.VideoCapture(location, cv2.CAP_FFMPEG)
    finally:
        cv2.utils.logging.setLogLevel(level)
    try:
        if not capture.isOpened():
            raise unreadable(name, "it is damaged, has no picture or uses an unknown codec. Export it as H.264 MP4.")
        check_size(int(capture.get(cv2.CAP_PROP_FRAME_WIDTH)), int(capture.get(cv2.CAP_PROP_FRAME_HEIGHT)), name)
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        yield capture
    finally:
        capture.release()


def _set_for_ffmpeg(variable: str, value: str) -> None:
    os.environ[variable] = value
    if sys.platform == "win32":  # there FFmpeg has another C runtime than Python, with its own copy of the environment
        ctypes.cdll.msvcrt._wputenv_s(variable, value)
