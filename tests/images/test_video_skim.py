"""Still stretches of a large video go undecoded, and its scenes stay the same."""

import math
from itertools import pairwise

import pytest

from tests.images.footage import record, view, with_clock, with_figure, with_noise
from vlm_pipeline.errors import ImageError
from vlm_pipeline.images.readers import video_skim
from vlm_pipeline.images.readers.video_frames import decode_frames, read_packets
from vlm_pipeline.images.scene_detection import detect

ROOM = view(0)


@pytest.fixture(autouse=True)
def every_video_is_large(monkeypatch):
    monkeypatch.setattr(video_skim, "MIN_PIXELS_PER_SECOND", 0)
    monkeypatch.setenv("OPENCV_FFMPEG_CAPTURE_OPTIONS", "")  # Only a worker process should keep what is set there.


def visited(path, start, end, rate=6, noise=0):
    """Every twelfth frame is a key frame."""
    rooms = [with_noise(ROOM, noise) for _ in range(5)]

    def picture_at(seconds):
        room = with_clock(rooms[round(seconds * rate) % len(rooms)], seconds)
        return with_figure(room, 200, 100, 30) if start <= seconds < end else room

    return str(record(path, 40, picture_at, rate))


def skimmed_times(path, max_gap=2, step=0.5):
    positions = video_skim.skim(path, "clip", read_packets(path, "clip"), step, max_gap, lambda _: True)
    return [seconds for seconds, _ in positions]


def starts(path, every=None):
    return [scene.start for scene in detect(path, "clip", every)]


@pytest.mark.parametrize("suffix", [".mp4", ".avi", ".mkv"])
def test_a_still_video_gives_its_key_frames_and_its_end(tmp_path, suffix):
    path = str(record(tmp_path / f"clip{suffix}", 12, lambda _: ROOM, 6))
    assert skimmed_times(path) == pytest.approx([0, 2, 4, 6, 8, *(10 + frame / 6 for frame in range(12))], abs=0.001)


@pytest.mark.parametrize(
    ("start", "end", "noise", "rate"),
    [(24.5, 26.5, 4, 6), (26, 28, 4, 6), (24.5, 26.5, 4, 24), (24.5, 25.5, 0, 6), (50, 50, 4, 6)],
)
def test_skimming_finds_the_scenes_that_decoding_everything_does(tmp_path, monkeypatch, start, end, noise, rate):
    path = visited(tmp_path / "clip.mp4", start, end, rate, noise)
    skimmed = starts(path)
    monkeypatch.setattr(video_skim, "MIN_PIXELS_PER_SECOND", math.inf)
    assert skimmed == starts(path) == ([0, start, end] if end > start else [0])


@pytest.mark.parametrize(("rate", "max_gap"), [(3, 2), (6, 1)])
def test_key_frames_that_are_too_far_apart_are_not_relied_on(tmp_path, rate, max_gap):
    path = str(record(tmp_path / "clip.mp4", 12, lambda _: ROOM, rate))
    assert len(skimmed_times(path, max_gap)) == 12 * rate


def test_frames_that_no_other_is_built_on_are_left_out_while_enough_remain(tmp_path):
    """Two of every three frames of this codec are such."""
    path = str(record(tmp_path / "clip.mkv", 4, lambda _: ROOM, 25, "mpg2"))
    thinned = skimmed_times(path, max_gap=0.1)
    assert len(thinned) < 40
    assert max(later - earlier for earlier, later in pairwise(thinned)) < 0.125
    assert len(skimmed_times(path, max_gap=0.1, step=0.1)) == 100


def test_a_two_second_visit_is_found_without_those_frames(tmp_path, monkeypatch):
    monkeypatch.setattr(video_skim, "_gaps", lambda _: [])  # This writer cannot put key frames far apart.
    visit = with_figure(ROOM, 200, 100, 30)
    path = str(record(tmp_path / "clip.mkv", 12, lambda at: visit if 4.4 <= at < 6.4 else ROOM, 25, "mpg2"))
    scenes = list(detect(path, "clip", None))
    assert [scene.start for scene in scenes] == pytest.approx([0, 4.5, 6.5], abs=0.125)
    assert scenes[-1].end == pytest.approx(12, abs=0.05)
    (shown,) = decode_frames(path, "clip", [scenes[1].time])
    assert shown.rgb[115, 205].max() < 60


def test_a_skimmed_video_that_is_cut_off_says_so(tmp_path):
    path = tmp_path / "clip.avi"
    visited(path, 50, 50)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(ImageError, match=r"cut off at (29|30)\."):
        starts(str(path))
