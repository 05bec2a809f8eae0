"""Decodes a video with OpenCV. Call it through `video.stream_video`, which runs it in a worker process."""

import ctypes
import math
import os
import sys
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.errors import ImageError
from vlm_pipeline.images.pixels import with_square_pixels
from vlm_pipeline.images.readers.containers import check_video
from vlm_pipeline.images.readers.pillow_formats import check_size
from vlm_pipeline.images.readers.video import Frame
from vlm_pipeline.images.sources import unreadable
from vlm_pipeline.runtime.worker_loop import report_progress

Times = NDArray[np.float64]  # Seconds, in order.

MAX_FILE_FRAMES = 5_000_000  # a day at 50 frames a second

_SEEK_BEYOND_SECONDS = 3  # a nearer frame is reached sooner by decoding up to it
_TOLERANCE_SECONDS = 0.001
_MAX_HIDDEN_FRAMES = 300  # more than the usual distance between key frames
_MAX_UNTIMED_SECONDS = 3  # A decoder gives a few frames at the end no time.
_FFMPEG_LOG_LEVEL = "OPENCV_FFMPEG_LOGLEVEL"  # OpenCV's only switch, read at first use


class VideoScan:
    """One pass through a video, which may be cut off or damaged."""

    def __init__(self, location: str, name: str) -> None:
        self._location, self._name = location, name
        self._restarts = False
        with Path(location).open("rb") as file:
            self._is_whole = check_video(file, name)
            file.seek(0)  # On macOS, all who open /dev/fd/N share one position.
        try:
            self._packets = _packet_times(location, name)
        except ImageError:
            if self._is_whole:
                raise
            raise self._nothing_left() from None
        self.frame_seconds = float(np.median(np.diff(self._packets[-100:]))) if len(self._packets) > 1 else 0.04
        self.end = float(self._packets[-1]) + self.frame_seconds  # After `frames`, it is where decoding ended.

    def frames(self, step: float) -> Iterator[tuple[float, NDArray[Any]]]:
        """Yield the time and BGR pixels of a frame every `step` seconds, and of each that is on show for longer."""
        held = iter(self._packets[:-1][np.diff(self._packets) > step] - _TOLERANCE_SECONDS)
        next_held, next_step, latest = next(held, math.inf), -math.inf, None
        out_of_order = 0
        with _capture(self._location, self._name) as capture:
            for seconds in _remaining_times(capture):
                if latest is not None and seconds <= latest:
                    out_of_order += 1
                    continue
                latest = seconds
                if seconds < min(next_step, next_held):
                    continue
                is_decoded, bgr = capture.retrieve()
                if not is_decoded:
                    break
                yield seconds, bgr
                next_step = ((seconds + _TOLERANCE_SECONDS) // step + 1) * step - _TOLERANCE_SECONDS
                while next_held <= seconds:
                    next_held = next(held, math.inf)
        if latest is None or next_step < 0:
            raise self._nothing_left()
        self.end = latest + self.frame_seconds
        self._restarts = out_of_order * self.frame_seconds > _MAX_UNTIMED_SECONDS
        self._is_whole &= bool(latest >= self._packets[-_MAX_HIDDEN_FRAMES:][0])

    def check_whole(self) -> None:
        """Raise if `frames` ended before the video should have, or had to pass over a part of it."""
        if self._restarts:
            cause = "its times start again midway, as in files that were joined, so a part of it was left out"
            raise unreadable(self._name, f"{cause}. Export it again as H.264 MP4.")
        if not self._is_whole:
            raise self.cut_off()

    def cut_off(self) -> ImageError:
        return unreadable(self._name, f"it is cut off at {self.end:.1f} s. Copy or export it again.")

    def _nothing_left(self) -> ImageError:
        return unreadable(self._name, "it is cut off or damaged, and none of it can be played. Copy it again.")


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
    packets = _packet_times(location, name)
    earliest_end = packets[-_MAX_HIDDEN_FRAMES:][0]
    for start in (packets[-1] - 1, earliest_end, 0):
        if (end := _last_time(location, start, name)) >= earliest_end:
            shifted: Times = packets - max(0, packets[-1] - end)
            return shifted[shifted > -_TOLERANCE_SECONDS]
    raise unreadable(name, "it cannot be decoded to its end. Export it again as H.264 MP4.")


def _packet_times(location: str, name: str) -> Times:
    """Decodes nothing. The frame count in a header is often missing or an estimate."""
    with _capture(location, name) as capture:
        capture.set(cv2.CAP_PROP_FORMAT, -1)
        times = np.fromiter(islice(_remaining_times(capture), MAX_FILE_FRAMES + 1), np.float64)
    if not len(times):
        raise unreadable(name, "it has no frames. Export it again.")
    if len(times) > MAX_FILE_FRAMES:
        raise unreadable(name, f"it is over the limit of {MAX_FILE_FRAMES:,} frames. Split it.")
    times.sort()
    return times[np.diff(times, prepend=-math.inf) > 0]


def _last_time(location: str, start: float, name: str) -> float:
    with _capture(location, name) as capture:
        if start > 0:
            capture.set(cv2.CAP_PROP_POS_MSEC, 1000 * start)
        return max(_remaining_times(capture), default=-math.inf)


def _choose_times(times: Times, count: int) -> list[float]:
    if len(times) <= count:
        return list(map(float, times))
    duration = (times[-1] - times[0]) * len(times) / (len(times) - 1)
    return _times_on_show(times, [times[0] + duration * (span + 0.5) / count for span in range(count)])


def _times_on_show(times: Times, moments: list[float]) -> list[float]:
    places = np.searchsorted(times, np.array(moments) + _TOLERANCE_SECONDS, "right") - 1
    return sorted({float(times[max(place, 0)]) for place in places})


def _decode(location: str, times: list[float], lead: float | None, name: str) -> Iterator[Frame]:
    """Seeks to `lead` seconds before each time, if that is given. Ends early at the first that it cannot reach."""
    with _capture(location, name) as capture:
        while times:
            time = times[0]
            if lead and time - lead - _seconds(capture) > _SEEK_BEYOND_SECONDS:
                capture.set(cv2.CAP_PROP_POS_MSEC, 1000 * (time - lead))
            reached = any(now >= time - _TOLERANCE_SECONDS for now in _remaining_times(capture))
            if not reached or (lead and _seconds(capture) > time + _TOLERANCE_SECONDS):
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
