import cv2
import numpy as np
import pytest
from PIL import Image

import vlm_pipeline as vp
from tests.images.footage import HEIGHT, WIDTH, record, slides, view, with_clock, with_figure, with_noise
from tests.scripted import scripted_pipeline
from vlm_pipeline.images import scenes
from vlm_pipeline.images.scenes import choose_frames, find_scenes

ROOM = view(0)


def spans(path, every=None):
    return [(scene.start, scene.end) for scene in find_scenes(path, every)]


def shaken(seconds):
    across, down = np.random.default_rng(int(2 * seconds)).normal(0, 1.5, 2)
    return cv2.warpAffine(ROOM, np.array([[1.1, 0, across - 16], [0, 1.1, down - 9]]), (WIDTH, HEIGHT))


@pytest.mark.parametrize(
    "picture_at",
    [
        pytest.param(lambda at: with_noise(ROOM, 10), id="noise"),
        pytest.param(lambda at: with_clock(ROOM, at), id="clock"),
        pytest.param(lambda at: with_clock(ROOM, at, (130, 90)), id="clock in the middle"),
        pytest.param(lambda at: cv2.convertScaleAbs(ROOM, alpha=1 - at / 30), id="dusk"),
        pytest.param(lambda at: cv2.convertScaleAbs(ROOM, alpha=1 - at % 1 / 4), id="flicker"),
        pytest.param(lambda at: cv2.add(ROOM // 2, (8 * at,) * 3), id="haze"),
        pytest.param(shaken, id="shake"),
    ],
)
def test_what_starts_no_scene(tmp_path, picture_at):
    assert spans(record(tmp_path / "clip.mp4", 18, picture_at)) == [(0, 18)]


@pytest.mark.parametrize(("top", "speed"), [(100, 0), (100, 15), (12, 0)])
def test_a_small_figure_has_its_own_scene(tmp_path, top, speed):
    def picture_at(seconds):
        picture = with_figure(ROOM, 200 + speed * (seconds - 5), top) if 5 <= seconds < 9 else ROOM
        return with_noise(with_clock(picture, seconds))

    before, during, after = find_scenes(record(tmp_path / "clip.mp4", 16, picture_at))
    assert (before.start, during.start, after.start, after.end) == (0, 5, 9, 16)
    assert 5 <= during.time < 9


def test_a_visit_in_a_short_clip_is_not_taken_for_a_place_that_always_moves(tmp_path):
    path = record(tmp_path / "clip.mp4", 5.5, lambda at: with_figure(ROOM, 200) if 1 <= at < 3 else ROOM)
    assert spans(path) == [(0, 1), (1, 3), (3, 5.5)]


def test_each_cut_starts_a_scene(tmp_path):
    assert spans(slides(tmp_path / "clip.mp4", 8, 1)) == [(at, at + 1) for at in range(8)]


def test_a_slow_dissolve_starts_a_scene(tmp_path):
    other = view(1)
    path = record(tmp_path / "clip.mp4", 40, lambda at: cv2.addWeighted(ROOM, 1 - at / 40, other, at / 40, 0))
    assert 2 <= len(spans(path)) <= 4


def test_a_pan_gives_a_few_scenes(tmp_path):
    wide = view(1, 5 * WIDTH)
    path = record(tmp_path / "clip.mp4", 30, lambda at: wide[:, int(40 * at) :][:, :WIDTH])
    assert [start for start, _ in spans(path)] == [0, 8, 24]


def test_frames_that_stay_on_show(tmp_path):
    first, *rest = (Image.fromarray(view(seed)) for seed in range(4))
    first.save(tmp_path / "clip.gif", save_all=True, append_images=rest, duration=[1000, 100, 7900, 1000])
    assert 1.1 in [scene.time for scene in find_scenes(tmp_path / "clip.gif")]
    assert [scene.time for scene in find_scenes(tmp_path / "clip.gif", 3)][1:3] == [1.1, 1.1]


@pytest.mark.parametrize(("width", "height"), [(8, 8), (2000, 2), (16, 600)])
def test_frames_of_any_shape(tmp_path, width, height):
    views = [cv2.resize(each, (width, height)) for each in (ROOM // 4, view(1))]
    assert spans(record(tmp_path / "clip.mp4", 4, lambda at: views[at >= 2])) == [(0, 2), (2, 4)]


def test_files_that_were_joined_are_not_half_read_in_silence(tmp_path):
    part = record(tmp_path / "part.ts", 5, lambda _: ROOM, rate=25).read_bytes()
    with pytest.raises(vp.ImageError, match="start again midway"):
        spans(part + part)


def test_a_large_video_is_looked_through_once(tmp_path, monkeypatch, own_home):
    monkeypatch.setattr(scenes, "_MIN_CACHED_BYTES", 0)
    path = slides(tmp_path / "clip.mp4")
    found = list(find_scenes(path))
    with monkeypatch.context() as patch:
        patch.delattr(scenes, "stream_video")
        assert list(find_scenes(path)) == found
    assert len(spans(path, 1)) == 6
    assert len(spans(slides(path, 2))) == 2


def test_a_question_sees_two_seconds_in_thirty_two(tmp_path):
    other = view(1)
    path = record(tmp_path / "clip.mp4", 32, lambda at: other if 15 <= at < 17 else ROOM)
    frames, omission = choose_frames(path, 8)
    assert ([frame.seconds for frame in frames], omission) == ([7.5, 16, 24.5], None)


def test_scenes_that_are_left_out_are_the_repeated_ones_and_are_told_of(tmp_path):
    views = [view(seed) for seed in (0, 1, 0, 1, 2, 0, 1)]
    path = record(tmp_path / "clip.mp4", 7, lambda at: views[int(at)])
    answer = vp.Model(scripted_pipeline()).ask("What?", video=path, frames=3)
    assert answer.text.count("Frame at") == 3 and "Frame at 4.5 s" in answer.text
    (note,) = answer.notes
    assert "has 7 scenes, and the model saw only 3" in note
