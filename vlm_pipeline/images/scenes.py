"""A video's scenes, and the frames that best show them."""

import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from vlm_pipeline.errors import VlmError, notify
from vlm_pipeline.images.readers.video import Frame, check_frame_count, read_frames, read_frames_at, stream_video
from vlm_pipeline.images.sources import FileSource, name_of
from vlm_pipeline.storage.atomic import replacing
from vlm_pipeline.storage.cache import digest
from vlm_pipeline.storage.fingerprints import file_stamp
from vlm_pipeline.storage.paths import expand_home, vlm_home

DETECTION_VERSION = 3  # Raise it when scenes would come out differently, so that cached ones are found again.
_MIN_CACHED_BYTES = 4 << 20  # A smaller video is soon looked through again.
_MIN_ANNOUNCED_BYTES = 50 << 20


class Scene(NamedTuple):
    """A stretch of a video. Times are in seconds."""

    start: float
    end: float
    time: float  # That of the frame which stands for it.
    is_still: bool  # That frame shows all there is to see.
    signature: bytes  # That frame in a few pixels.


class FrameChoice(NamedTuple):
    """The frames that a question is asked about."""

    frames: Generator[Frame, None, None]
    omission: str | None  # A sentence that says so, if some scenes have no frame.


def find_scenes(source: FileSource, every: float | None = None) -> Iterator[Scene]:
    """Yield a video's scenes, or its spans of `every` seconds. A cut-off video raises after those that it has."""
    cache = None
    if isinstance(source, str | os.PathLike):
        with suppress(OSError, ValueError):  # Reading it will say what is wrong.
            path = expand_home(source).resolve()
            stamp = file_stamp(path)
            if stamp[0] >= _MIN_CACHED_BYTES:
                cache = vlm_home() / "cache" / "scenes" / digest(str(path), stamp, every, DETECTION_VERSION)
    if cache and (cached := _read_cache(cache)):
        yield from cached
        return
    if cache and stamp[0] >= _MIN_ANNOUNCED_BYTES:
        notify(f"Looking for changes in {name_of(source)}. That takes a few minutes for each hour of video.")
    scenes = []
    for scene in stream_video(source, _detect, every, may_be_cut=True):
        scenes.append(scene)
        yield scene
    if cache:
        _write_cache(cache, scenes)


def choose_frames(source: FileSource, count: int) -> FrameChoice:
    """Choose at most `count` frames: one for each scene, and the rest from the scenes in which something changes.

    A video of one scene is sampled evenly, in case its motion is too slight to be found.
    """
    check_frame_count(count)
    scenes = list(find_scenes(source))
    if len(scenes) == 1:
        return FrameChoice(read_frames(source, count), None)
    if len(scenes) <= count:
        return FrameChoice(read_frames_at(source, _spread_over(scenes, count)), None)
    times = sorted(scene.time for scene in _most_varied(scenes, count))
    omission = f"The video has {len(scenes):,} scenes, and the model saw only {count} of them."
    return FrameChoice(read_frames_at(source, times), omission)


def clock_time(seconds: float) -> str:
    """Write a time as a player shows it, such as 1:05 or 1:02:03.5."""
    minutes, tenths = divmod(round(10 * seconds), 600)
    hours, minutes = divmod(minutes, 60)
    rest = f"{tenths / 10:04.1f}".removesuffix(".0")
    return f"{hours}:{minutes:02}:{rest}" if hours else f"{minutes}:{rest}"


def _spread_over(scenes: Sequence[Scene], count: int) -> list[float]:
    shares = dict.fromkeys(scenes, 1)
    changing = [scene for scene in scenes if not scene.is_still]
    for _ in range(count - len(scenes) if changing else 0):
        shares[max(changing, key=lambda scene: (scene.end - scene.start) / shares[scene])] += 1
    times: list[float] = []
    for scene, share in shares.items():
        middles = [scene.start + (scene.end - scene.start) * (part + 0.5) / share for part in range(share)]
        middles[int(np.abs(np.array(middles) - scene.time).argmin())] = scene.time
        times += middles
    return times


def _most_varied(scenes: Sequence[Scene], count: int) -> list[Scene]:
    """Start from the longest scene, and keep adding the one that is least like any so far."""
    looks = np.array([np.frombuffer(scene.signature, np.uint8) for scene in scenes], np.float32)
    chosen = [int(np.argmax([scene.end - scene.start for scene in scenes]))]
    distances = np.full(len(scenes), np.inf)
    while len(chosen) < count:
        distances = np.minimum(distances, np.linalg.norm(looks - looks[chosen[-1]], axis=1))
        distances[chosen[-1]] = -1
        chosen.append(int(distances.argmax()))
    return [scenes[index] for index in chosen]


def _read_cache(path: Path) -> list[Scene]:
    try:
        return msgspec.msgpack.decode(path.read_bytes(), type=list[Scene])
    except (OSError, msgspec.DecodeError):
        return []


def _write_cache(path: Path, scenes: list[Scene]) -> None:
    with suppress(OSError, VlmError):  # A read-only store only costs time.
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(msgspec.msgpack.encode(scenes))


def _detect(location: str, name: str, every: float | None) -> Iterator[Scene]:
    from vlm_pipeline.images.scene_detection import detect  # Only the worker needs OpenCV.

    return detect(location, name, every)
