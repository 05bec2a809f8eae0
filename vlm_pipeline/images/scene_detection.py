"""Divides a video into scenes or equal spans, in one pass that holds a few seconds of small frames.

It runs in a worker process, for `scenes.find_scenes`.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

import cv2
import numpy as np

from vlm_pipeline.images import frame_changes
from vlm_pipeline.images.frame_changes import Picture
from vlm_pipeline.images.readers.video_scan import VideoScan
from vlm_pipeline.images.scenes import Scene

STEP_SECONDS = 0.5  # Frames are looked at this often.
MAX_GAP_SECONDS = 2  # In a large video that stands still, key frames that are this close are enough.

_SETTLE_SECONDS = 3  # A shorter pause does not end a movement.
_MIN_SHOT_SECONDS = 0.9  # So flashing lights do not give a scene for each flash.
_FIRST_SPLIT_SECONDS = 8  # Motion that goes on is split after this long, and then after twice as long each time.
_LAST_SPLIT_SECONDS = 30
_ADAPT_SECONDS = 2  # The background follows slow changes with this delay.
_UNREST_WINDOW_SECONDS = 2
_UNREST_WINDOWS = 5
_MIN_UNREST_WINDOWS = 3  # Something that comes and goes changes its place in two.
_CUT_SHARE = 0.08
_SURE_CUT_SHARE = 0.35  # Less may be something large that came into the same view.
_SURGE = 4  # A cut or a newcomer changes this many times as much as the steps before it.
_SURGE_SHARE = 0.004
_MIN_SURGE_SECONDS = 2  # Until then, it is the first mover that is still coming into view.
_CUT_COLOUR_DISTANCE = 0.5
_NEW_VIEW_DISPLACEMENT = 0.6
_SIGNATURE_SIZE = (12, 8)
_MAX_DRIFT = 24  # Once some part's brightness has crept this many levels, an earlier frame no longer stands for it.

Sample = tuple[float, Picture]


class _Observation(NamedTuple):
    """What happened between a sampled frame and the one before it."""

    seconds: float
    signature: bytes
    is_cut: bool = False
    has_motion: bool = False  # Something moved in the view.
    is_surge: bool = False  # Much more moved than just before.
    is_new_view: bool = False  # The camera has travelled, or the picture has slowly dissolved into another.
    is_altered: bool = False  # It differs in any way that can be seen, which includes the light.
    prominence: float = 0.0  # The share of a fixed view that differs from how it was before the motion.


def detect(location: str, name: str, every: float | None) -> Iterator[Scene]:
    scan = VideoScan(location, name)
    step = min(STEP_SECONDS, every or STEP_SECONDS)
    observations = _Watcher(step).watch(scan, min(MAX_GAP_SECONDS, every or MAX_GAP_SECONDS))
    return _equal_spans(observations, every, scan) if every else _scenes(observations, scan)


class _Unrest:
    """How much each place has changed in every one of the last few windows, as leaves and a clock's seconds do."""

    def __init__(self, opening: list[Sample]) -> None:
        """The opening seconds are judged by themselves, since nothing came before them."""
        self.levels = np.zeros(opening[0][1].shape[:2], np.uint8)
        self._windows: deque[Picture] = deque(maxlen=_UNREST_WINDOWS)
        self._current = self.levels.copy()
        self._seconds, self._picture = opening[0]
        for sample in opening:
            self.add(*sample)

    def add(self, seconds: float, picture: Picture) -> None:
        if seconds <= self._seconds:
            return
        finished = int(seconds // _UNREST_WINDOW_SECONDS - self._seconds // _UNREST_WINDOW_SECONDS)
        for _ in range(min(finished, _UNREST_WINDOWS)):
            self._windows.append(self._current)
            self._current = np.zeros_like(self._current)
        if finished and len(self._windows) >= _MIN_UNREST_WINDOWS:
            self.levels = np.minimum.reduce(self._windows)
        self._current = np.maximum(self._current, frame_changes.local_motion(self._picture, picture))
        self._seconds, self._picture = seconds, picture


class _Watcher:
    """Observes a video's frames, and tells the scan which stretches it need not decode."""

    def __init__(self, step: float) -> None:
        self._step = step
        self._size: tuple[int, ...] | None = None
        self._state: tuple[_Observer, _Unrest] | None = None  # It is set once the opening seconds have been seen.

    def watch(self, scan: VideoScan, max_gap: float) -> Iterator[_Observation]:
        frames = scan.frames(self._step, max_gap, self._is_unchanged)
        samples = ((seconds, self._shrunken(frame)) for seconds, frame in frames)
        opening = list(islice(samples, round(_UNREST_WINDOWS * _UNREST_WINDOW_SECONDS / self._step) + 1))
        seconds, picture = opening[0]
        observer, unrest = self._state = _Observer(picture), _Unrest(opening)
        yield _Observation(seconds, _signature(picture).tobytes())
        for now, picture in chain(opening[1:], samples):
            yield observer.observe(now, picture, unrest.levels, now - seconds)
            unrest.add(now, picture)
            seconds = now

    def _is_unchanged(self, frame: Picture) -> bool:
        if self._state is None:
            return False
        observer, unrest = self._state
        change = frame_changes.compare(observer.background, self._shrunken(frame), unrest.levels)
        return not change.share and change.camera is None

    def _shrunken(self, frame: Picture) -> Picture:
        """All get the size of the first, since a recording of a call or a broadcast changes size on the way."""
        picture = frame_changes.shrink(frame)
        self._size = self._size or picture.shape[1::-1]
        return cv2.resize(picture, self._size)


class _Observer:
    """Compares each frame with a background, which follows slow changes and is replaced after any other."""

    def __init__(self, picture: Picture) -> None:
        self._background = picture.astype(np.float32)
        self._before_motion: Picture | None = picture  # It is None once the camera has moved.
        self._view, self._travel = picture, np.eye(3)
        self._last_altered = _signature(picture)
        self._shares = deque([0.0], 4)  # How much the last few steps changed.
        self._last_motion = 0.0

    @property
    def background(self) -> Picture:
        return cv2.convertScaleAbs(self._background)

    def observe(self, seconds: float, picture: Picture, unrest: Picture, step: float) -> _Observation:
        background = self.background
        share, ticked, camera = frame_changes.compare(background, picture, unrest)
        is_cut = self._is_cut(share, background, picture)
        is_surge = share > max(_SURGE_SHARE, _SURGE * max(self._shares))
        if camera is not None:
            self._before_motion, self._view, self._travel = None, picture, camera @ self._travel
        elif is_cut:
            self._before_motion = picture
        elif seconds - self._last_motion > _SETTLE_SECONDS:
            self._before_motion = background
        prominence = 0.0
        if share and self._before_motion is not None:
            prominence = float(frame_changes.changed_pixels(self._before_motion, picture, unrest)[0].mean())
        has_travelled = frame_changes.displacement(self._travel, picture) > _NEW_VIEW_DISPLACEMENT
        is_new_view = has_travelled or (not share and frame_changes.is_other_view(self._view, picture))
        if is_cut or is_new_view:
            self._travel = np.eye(3)
        if share or is_new_view:
            self._view = picture
        signature = _signature(picture)
        has_changed = share > 0 or camera is not None
        is_altered = has_changed or cv2.absdiff(signature, self._last_altered).max() > _MAX_DRIFT
        if is_altered:
            self._last_altered = signature
        cv2.accumulateWeighted(picture, self._background, 1 if has_changed else min(step / _ADAPT_SECONDS, 1))
        np.copyto(self._background, picture, where=ticked[..., None])
        self._shares.append(share)
        if share:
            self._last_motion = seconds
        return _Observation(
            seconds, signature.tobytes(), is_cut, share > 0, is_surge, is_new_view, bool(is_altered), prominence
        )

    def _is_cut(self, share: float, before: Picture, after: Picture) -> bool:
        if share < _CUT_SHARE or (share < _SURE_CUT_SHARE and not frame_changes.is_other_view(before, after)):
            return False
        is_sudden = share > _SURGE * self._shares[-1]
        return is_sudden or frame_changes.colour_distance(before, after) > _CUT_COLOUR_DISTANCE


@dataclass
class _Stretch:
    """A scene or span whose end is not known yet."""

    start: float
    first: _Observation
    is_still: bool = True

    def __post_init__(self) -> None:
        self._best = self.first
        self._spread = [self.first]  # At most 32 frames, evenly spread, among which the middle one is found.
        self._count, self._stride = 1, 1

    def add(self, observation: _Observation) -> None:
        self.is_still &= not observation.is_altered
        if observation.prominence > self._best.prominence:
            self._best = observation
        if self._count % self._stride == 0:
            self._spread.append(observation)
        if len(self._spread) > 32:
            self._spread, self._stride = self._spread[::2], 2 * self._stride
        self._count += 1

    def ended(self, end: float) -> Scene:
        """It is shown by the frame in which most has entered a fixed view, or else by its middle one."""
        shown = self._best if self._best.prominence and not self.is_still else self._spread[len(self._spread) // 2]
        return Scene(round(self.start, 3), round(end, 3), round(shown.seconds, 3), self.is_still, shown.signature)


class _SceneCutter:
    """Starts a scene at a cut, when something moves in a quiet view, and when it has come to rest or left."""

    def __init__(self, first: _Observation) -> None:
        self._scene = _Stretch(0.0, first)
        self._pause: list[_Observation] = []  # From the latest motion on. If no more comes, they open the next scene.
        self._began_with_cut = True
        self._is_moving = self._is_new_view = False
        self._split_after = _FIRST_SPLIT_SECONDS

    def add(self, now: _Observation) -> Iterator[Scene]:
        """Yield the scenes that are now known to have ended."""
        last_motion = self._pause[0] if self._pause else self._scene.first
        if self._is_moving and now.seconds - last_motion.seconds > _SETTLE_SECONDS:
            yield from self._come_to_rest()
        length = now.seconds - self._scene.start
        self._is_new_view |= now.is_new_view
        is_event = self._is_event(now, length)
        is_overdue = (now.has_motion or self._is_new_view) and length >= self._split_after
        if now.has_motion or is_overdue:
            self._absorb_pause()
        if is_event or is_overdue:
            yield self._start_scene(now)
            self._split_after = _FIRST_SPLIT_SECONDS if is_event else min(2 * self._split_after, _LAST_SPLIT_SECONDS)
            self._is_moving = now.has_motion and not now.is_cut
        elif now.has_motion or self._pause:
            self._pause.append(now)
            self._is_moving = True
        else:
            self._scene.add(now)

    def finish(self, end: float) -> Iterator[Scene]:
        if self._pause and end - self._pause[0].seconds > 1:
            yield from self._come_to_rest()
        self._absorb_pause()
        yield self._scene.ended(end)

    def _is_event(self, now: _Observation, length: float) -> bool:
        if self._began_with_cut and length < _MIN_SHOT_SECONDS:
            return False
        is_newcomer = now.is_surge and length >= _MIN_SURGE_SECONDS
        return now.is_cut or is_newcomer or (now.has_motion and not self._is_moving)

    def _come_to_rest(self) -> Iterator[Scene]:
        self._is_moving = False
        if self._pause and not self._is_new_view:
            yield self._start_scene(self._pause.pop(0)._replace(prominence=0, is_cut=False))
        self._absorb_pause()

    def _start_scene(self, first: _Observation) -> Scene:
        """Returns the scene that this ends."""
        ended = self._scene.ended(first.seconds)
        self._scene = _Stretch(first.seconds, first)
        self._began_with_cut, self._is_new_view = first.is_cut, False
        return ended

    def _absorb_pause(self) -> None:
        for observation in self._pause:
            self._scene.add(observation)
        self._pause.clear()


def _scenes(observations: Iterator[_Observation], scan: VideoScan) -> Iterator[Scene]:
    cutter = _SceneCutter(next(observations))
    for observation in observations:
        yield from cutter.add(observation)
    yield from cutter.finish(scan.end)
    scan.check_whole()


def _equal_spans(observations: Iterator[_Observation], every: float, scan: VideoScan) -> Iterator[Scene]:
    """A span in which nothing has changed is shown by the same frame as the one before, so that is encoded once."""
    unchanged: Scene | None = None
    for span, end in _spans(observations, every, scan):
        scene = span.ended(end)
        if unchanged and span.is_still and not span.first.is_altered:
            scene = scene._replace(time=unchanged.time)
        unchanged = scene if span.is_still else None
        yield scene
    scan.check_whole()


def _spans(observations: Iterable[_Observation], every: float, scan: VideoScan) -> Iterator[tuple[_Stretch, float]]:
    number, every = 1, float(every)  # Rows tell times from other numbers by their type.
    span: _Stretch | None = None
    for now in observations:
        if span is None:
            span, latest = _Stretch(0.0, now), now
            continue
        while now.seconds + 0.001 >= number * every:
            yield span, number * every
            is_within = now.seconds + 0.001 < (number + 1) * every
            span = _Stretch(number * every, now if is_within else latest._replace(is_altered=False))
            number += 1
        if span.first is not now:
            span.add(now)
        latest = now
    assert span
    while scan.end > number * every + scan.frame_seconds / 2:  # The last frame may stay on show for long.
        yield span, number * every
        span = _Stretch(number * every, latest._replace(is_altered=False))
        number += 1
    yield span, scan.end


def _signature(picture: Picture) -> Picture:
    return cv2.resize(picture, _SIGNATURE_SIZE, interpolation=cv2.INTER_AREA)
