"""Steps through a video, and leaves undecoded the frames between two key frames that show nothing new.

Decoding is most of the cost of a large video. Whatever lasts as long as the gap between key frames is on one of them.
Something briefer is caught only if it swells the packets between, which heavy noise can hide.

Where key frames are far apart, only the frames that no other is built on are left out. Packet sizes cannot be relied
on there, since a figure that crosses a noisy view changes them less than the noise does. Leaving out every B-frame
would be faster, but other frames may be built on those, and OpenCV has no switch for the loop filter.
"""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import chain, pairwise
from statistics import median
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.images.readers.video_frames import (
    SEEK_BEYOND_SECONDS,
    TOLERANCE_SECONDS,
    Packets,
    open_capture,
    remaining_times,
)

Position = tuple[float, cv2.VideoCapture]  # A frame's time, and a capture that holds it until the next is asked for.
IsUnchanged = Callable[[NDArray[Any]], bool]  # Whether a BGR frame looks like the latest that was sampled.

MIN_PIXELS_PER_SECOND = 10_000_000  # Less is decoded whole in little time.
_MIN_FRAMES_BETWEEN_KEYS = 5  # With fewer, little would be saved.
_MIN_FRAMES_IN_STEP = 4  # Encoders seldom write more than three frames in a row that no other is built on.
_SWELLING = 1.15  # times the bytes of most recent gaps
_RECENT_GAPS = 9
_MAX_LAG_SECONDS = 0.2  # A key frame's time and its packet's differ where frames are reordered.


class _Gap(NamedTuple):
    """The frames that lead up to a key frame."""

    end: float
    seconds: float
    is_swollen: bool


_NO_GAP = _Gap(math.inf, math.inf, False)


def skim(
    location: str, name: str, packets: Packets, step: float, max_gap: float, is_unchanged: IsUnchanged
) -> Generator[Position, None, None]:
    """Yield enough frames to take one every `step`, except in still gaps, which last at most `max_gap`."""
    is_large = packets.pixels_per_second >= MIN_PIXELS_PER_SECOND
    gaps = _gaps(packets) if is_large else []
    longest = max_gap * 1.01  # 60 frames at 29.97 a second count as 2 seconds.
    if not gaps or median(gap.seconds for gap in gaps[1:]) > longest:
        has_frames_to_spare = np.diff(packets.times).max(initial=0) <= step / _MIN_FRAMES_IN_STEP
        with open_capture(location, name, "nonref" if is_large and has_frames_to_spare else "default") as capture:
            yield from ((seconds, capture) for seconds in remaining_times(capture))
        return
    reached, was_still = -math.inf, False
    with open_capture(location, name, "nonkey") as keys, closing(_Player(location, name)) as player:
        for gap, following, seconds in zip(gaps, [*gaps[1:], _NO_GAP], remaining_times(keys), strict=False):
            if abs(seconds - gap.end) > _MAX_LAG_SECONDS:
                break
            if was_still and following.end - reached <= longest and not (gap.is_swollen or following.is_swollen):
                continue  # The next key frame is near enough.
            is_decoded, bgr = keys.retrieve()
            if not is_decoded:
                break
            is_still = is_unchanged(bgr)
            if was_still and is_still and gap.seconds <= longest and (gap.seconds <= step or not gap.is_swollen):
                yield seconds, keys
            else:
                yield from player.play(reached, seconds)
            reached, was_still = seconds, is_still
        yield from player.play(reached, math.inf)


def _gaps(packets: Packets) -> list[_Gap]:
    """The list is empty if skimming would not pay, or the times start again."""
    keys, sizes = packets.key_times.tolist(), packets.gap_bytes.tolist()
    if not 2 <= len(keys) <= len(packets.times) / _MIN_FRAMES_BETWEEN_KEYS or np.diff(keys).min() <= 0:
        return []
    gaps = [_Gap(keys[0], 0, False)]
    recent: deque[int] = deque(maxlen=_RECENT_GAPS)
    for (start, end), size in zip(pairwise(keys), sizes, strict=True):
        recent.append(size)
        gaps.append(_Gap(end, end - start, size > _SWELLING * median(recent)))
    return gaps


class _Player:
    """Decodes every frame of the stretches that it is asked for, and seeks from one to the next."""

    def __init__(self, location: str, name: str) -> None:
        self._location, self._name = location, name
        self._seconds, self._can_seek = 0.0, True
        self._positions = self._from(0)

    def play(self, after: float, until: float) -> Iterator[Position]:
        if self._can_seek and after - self._seconds > SEEK_BEYOND_SECONDS:
            self.close()
            self._positions = self._from(after)
        for position in self._positions:
            self._seconds = position[0]
            if self._seconds > after + TOLERANCE_SECONDS:
                yield position
            if self._seconds >= until - TOLERANCE_SECONDS:
                return

    def close(self) -> None:
        self._positions.close()

    def _from(self, start: float) -> Generator[Position, None, None]:
        """Seeking assumes a steady frame rate and an index. Once it has missed, the video is decoded from its start."""
        if start:
            with open_capture(self._location, self._name) as capture:
                capture.set(cv2.CAP_PROP_POS_MSEC, 1000 * (start - _MAX_LAG_SECONDS))
                times = remaining_times(capture)
                first = next(times, math.inf)
                if first <= start:
                    yield from ((seconds, capture) for seconds in chain([first], times))
                    return
            self._can_seek = False
        with open_capture(self._location, self._name) as capture:
            yield from ((seconds, capture) for seconds in remaining_times(capture))
