"""Decodes a video with OpenCV. Call it through `video.stream_video`, which runs it in a worker process."""

import ctypes
import math
import os
import sys
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

import cv2
import numpy as np

from vlm_pipeline.images.pixels import with_square_pixels
from vlm_pipeline.images.readers.pillow_formats import check_size
from vlm_pipeline.images.readers.video import Frame
from vlm_pipeline.images.sources import unreadable
from vlm_pipeline.runtime.worker_loop import report_progress

MAX_FILE_FRAMES = 5_000_000  # a day at 50 frames a second

_SEEK_BEYOND_SECONDS = 4  # a nearer frame is reached sooner by decoding up to it
_TOLERANCE_SECONDS = 0.001
_MAX_HIDDEN_FRAMES = 300  # more than the usual distance between key frames
_FFMPEG_LOG_LEVEL = "OPENCV_FFMPEG_LOGLEVEL"  # OpenCV's only switch, read at first use


def sample_frames(location: str, name: str, count: int) -> Iterator[Frame]:
    times = _choose_times(_frame_times(location, name), count)
    # Seeking assumes a steady frame rate and an index. Where it misses, decode from the start instead.
    for seek in (True, False):
        for frame in _decode(location, times, seek, name):
            times = _later_than(frame, times)
            yield frame
        if not times:
            return
    raise unreadable(name, f"it cannot be decoded at {times[0]:.1f} s. Export it again as H.264 MP4.")


def _frame_times(location: str, name: str) -> list[float]:
    """A clip trimmed without re-encoding starts with packets that are never shown, so align the ends."""
    packets = _packet_times(location, name)
    earliest_end = packets[-_MAX_HIDDEN_FRAMES:][0]
    for start in (packets[-1] - 1, earliest_end, 0):
        if (end := _last_time(location, start, name)) >= earliest_end:
            shifted = (time - max(0, packets[-1] - end) for time in packets)
            return [time for time in shifted if time > -_TOLERANCE_SECONDS]
    raise unreadable(name, "it cannot be decoded to its end. Export it again as H.264 MP4.")


def _packet_times(location: str, name: str) -> list[float]:
    """Decodes nothing. The frame count in a header is often missing or an estimate."""
    with _capture(location, name) as capture:
        capture.set(cv2.CAP_PROP_FORMAT, -1)
        times = list(islice(_remaining_times(capture), MAX_FILE_FRAMES + 1))
    if not times:
        raise unreadable(name, "it has no frames. Export it again.")
    if len(times) > MAX_FILE_FRAMES:
        raise unreadable(name, f"it is over the limit of {MAX_FILE_FRAMES:,} frames. Split it.")
    return sorted(set(times))


def _last_time(location: str, start: float, name: str) -> float:
    with _capture(location, name) as capture:
        if start > 0:
            capture.set(cv2.CAP_PROP_POS_MSEC, 1000 * start)
        return max(_remaining_times(capture), default=-math.inf)


def _choose_times(times: list[float], count: int) -> list[float]:
    if len(times) <= count:
        return times
    duration = (times[-1] - times[0]) * len(times) / (len(times) - 1)
    middles = (times[0] + duration * (span + 0.5) / count for span in range(count))
    return sorted({times[bisect_right(times, middle + _TOLERANCE_SECONDS) - 1] for middle in middles})


def _decode(location: str, times: list[float], seek: bool, name: str) -> Iterator[Frame]:
    """Ends early at the first time that it cannot reach."""
    with _capture(location, name) as capture:
        while times:
            time = times[0]
            if seek and time - _seconds(capture) > _SEEK_BEYOND_SECONDS:
                capture.set(cv2.CAP_PROP_POS_MSEC, 1000 * (time - 1))
            reached = any(now >= time - _TOLERANCE_SECONDS for now in _remaining_times(capture))
            if not reached or (seek and _seconds(capture) > time + _TOLERANCE_SECONDS):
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
    return times[bisect_right(times, frame.seconds + _TOLERANCE_SECONDS) :]


def _remaining_times(capture: cv2.VideoCapture) -> Iterator[float]:
    """Steps through the frames; the capture holds the one whose time was yielded last."""
    while capture.grab():
        report_progress()
        yield _seconds(capture)


def _seconds(capture: cv2.VideoCapture) -> float:
    return capture.get(cv2.CAP_PROP_POS_MSEC) / 1000


@contextmanager
def _capture(location: str, name: str) -> Iterator[cv2.VideoCapture]:
    ffmpeg_level = os.environ.setdefault(_FFMPEG_LOG_LEVEL, "-8")  # quiet
    if sys.platform == "win32":  # there FFmpeg has another C runtime than Python, with its own copy of the environment
        ctypes.cdll.msvcrt._wputenv_s(_FFMPEG_LOG_LEVEL, ffmpeg_level)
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
