"""Samples a whole video in one pass. It runs in a worker process."""

import math
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.errors import ImageError
from vlm_pipeline.images.readers.containers import check_video
from vlm_pipeline.images.readers.video_frames import MAX_HIDDEN_FRAMES, TOLERANCE_SECONDS, read_packets
from vlm_pipeline.images.readers.video_skim import IsUnchanged, skim
from vlm_pipeline.images.sources import unreadable

_MAX_UNTIMED_SECONDS = 3  # A decoder gives a few frames at the end no time.


class VideoScan:
    """One pass through a video, which may be cut off or damaged."""

    def __init__(self, location: str, name: str) -> None:
        self._location, self._name = location, name
        self._restarts = False
        with Path(location).open("rb") as file:
            self._is_whole = check_video(file, name)
            file.seek(0)  # On macOS, all who open /dev/fd/N share one position.
        try:
            self._packets = read_packets(location, name)
        except ImageError:
            if self._is_whole:
                raise
            raise self._nothing_left() from None
        times = self._packets.times
        self.frame_seconds = float(np.median(np.diff(times[-100:]))) if len(times) > 1 else 0.04
        self.end = float(times[-1]) + self.frame_seconds  # After `frames`, it is where decoding ended.

    def frames(self, step: float, max_gap: float, is_unchanged: IsUnchanged) -> Iterator[tuple[float, NDArray[Any]]]:
        """Yield the time and BGR pixels of a frame every `step` seconds, and of each that is on show for longer.

        Where a large video stands still, only its key frames are given, if they are at most `max_gap` seconds apart.
        """
        times = self._packets.times
        held = iter(times[:-1][np.diff(times) > step] - TOLERANCE_SECONDS)
        next_held, next_step, latest = next(held, math.inf), -math.inf, None
        out_of_order = 0
        with closing(skim(self._location, self._name, self._packets, step, max_gap, is_unchanged)) as positions:
            for seconds, capture in positions:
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
                next_step = ((seconds + TOLERANCE_SECONDS) // step + 1) * step - TOLERANCE_SECONDS
                while next_held <= seconds:
                    next_held = next(held, math.inf)
        if latest is None or next_step < 0:
            raise self._nothing_left()
        self.end = latest + self.frame_seconds
        self._restarts = out_of_order * self.frame_seconds > _MAX_UNTIMED_SECONDS
        self._is_whole &= bool(latest >= times[-MAX_HIDDEN_FRAMES:][0])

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
