"""Steps through a video, and leaves undecoded the frames between two key frames that show nothing new.

Decoding is most of the cost of a large video. Whatever lasts as long as the gap between key frames is on one of them.
Something briefer is caught only if it swells the packets between, which heavy noise can hide.
"""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import chain
from statistics import median
from typing import Any, NamedTuple

import cv2
from numpy.typing import NDArray

from vlm_pipeline.images.readers.video_frames import (
    SEEK_BEYOND_SECONDS,
    TOLERANCE_SECONDS,
    open_capture,
    remaining_times,
)

Position = tuple[float, cv2.VideoCapture]  # A frame's time, and a capture that holds it until the next is asked for.
IsUnchanged = Callable[[NDArray[Any]], bool]  # Whether a BGR frame looks like the latest that was sampled.

MIN_PIXELS_PER_SECOND = 10_000_000  # Less is decoded whole in little time.
_MIN_FRAMES_BETWEEN_KEYS = 5  # With fewer, little would be saved.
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
    location: str, name: str, step: float, max_gap: float, is_unchanged: IsUnchanged
) -> Generator[Position, None, None]:
    """Yield every frame but those of still gaps, which last at most `max_gap`. Frames are wanted every `step`."""
    gaps = _gaps(location, name)
    longest = max_gap * 1.01  # 60 frames at 29.97 a second count as 2 seconds.
    if not gaps or median(gap.seconds for gap in gaps) > longest:
        with open_capture(location, name) as capture:
            yield from ((seconds, capture) for seconds in remaining_times(capture))
        return
    reached, was_still = -math.inf, False
    with open_capture(location, name, key_frames_only=True) as keys, closing(_Player(location, name)) as player:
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


def _gaps(location: str, name: str) -> list[_Gap]:
    """Read the packets without decoding them. The list is empty if skimming would not pay, or the times start again."""
    gaps: list[_Gap] = []
    recent: deque[int] = deque(maxlen=_RECENT_GAPS)
    size = frames = 0
    with open_capture(location, name) as capture:
        dimensions = cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT, cv2.CAP_PROP_FPS
        if math.prod(map(capture.get, dimensions)) < MIN_PIXELS_PER_SECOND:
            return []
        capture.set(cv2.CAP_PROP_FORMAT, -1)
        for seconds in remaining_times(capture):
            frames += 1
            if not capture.get(cv2.CAP_PROP_LRF_HAS_KEY_FRAME):
                is_read, packet = capture.retrieve()
                size += packet.size if is_read else 0
                continue
            if gaps and seconds <= gaps[-1].end:
                return []
            if gaps:
                recent.append(size)
                gaps.append(_Gap(seconds, seconds - gaps[-1].end, size > _SWELLING * median(recent)))
            else:
                gaps.append(_Gap(seconds, 0, False))
            size = 0
    return gaps if frames >= _MIN_FRAMES_BETWEEN_KEYS * len(gaps) else []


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
