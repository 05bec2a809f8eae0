import os
import struct
import subprocess
import sys

import cv2
import numpy as np
import pytest
from PIL import Image

from vlm_pipeline.errors import ImageError, InputError
from vlm_pipeline.images import isolation
from vlm_pipeline.images.readers import pillow_formats
from vlm_pipeline.images.readers.video import MAX_FRAMES, read_frames


def film(path, frames=200):
    """Ten frames a second. The left half's red gives the frame's number; the right half is black."""
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 10, (64, 32))
    for number in range(frames):
        bgr = np.zeros((32, 64, 3), np.uint8)
        bgr[:, :32, 2] = 40 + number
        writer.write(bgr)
    writer.release()
    return path


@pytest.mark.parametrize("suffix", ["mp4", "mov", "mkv", "avi"])
@pytest.mark.parametrize("count", [1, 4, 20])
def test_frames_are_even_and_match_their_times(tmp_path, suffix, count):
    frames = list(read_frames(film(tmp_path / f"clip.{suffix}"), count))
    assert [frame.seconds for frame in frames] == pytest.approx((np.arange(count) + 0.5) * 20 / count)
    for frame in frames:
        assert frame.rgb[16, 8].tolist() == pytest.approx([40 + 10 * frame.seconds, 0, 0], abs=6)


def test_a_short_video_gives_each_frame_once(tmp_path):
    frames = read_frames(film(tmp_path / "clip.mp4", 3), MAX_FRAMES)
    assert [frame.seconds for frame in frames] == pytest.approx([0, 0.1, 0.2])


def test_uneven_frame_rate(tmp_path):
    first, *rest = (Image.new("L", (16, 16), 20 * number) for number in range(10))
    first.save(tmp_path / "clip.gif", save_all=True, append_images=rest, duration=[100] * 5 + [4000] * 5)
    frames = list(read_frames(tmp_path / "clip.gif", 2))
    assert [(frame.seconds, frame.rgb[0, 0, 0]) for frame in frames] == [(4.5, 120), (12.5, 160)]


def test_phone_held_upright(tmp_path):
    path = film(tmp_path / "clip.mp4", 3)
    data = bytearray(path.read_bytes())
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, 0, 1 << 16, 0, -1 << 16, 0)
    path.write_bytes(data)
    (frame,) = read_frames(path, 1)
    assert frame.rgb.shape == (64, 32, 3)
    assert frame.rgb[8, 16, 0] > 30 > frame.rgb[56, 16, 0]


@pytest.mark.parametrize("name", ["видео 動画", "concat:%d.mp4", "\udcff.mp4"], ids=ascii)
@pytest.mark.linux
def test_odd_names(tmp_path, name, monkeypatch):
    film(tmp_path / "clip.mp4", 3).rename(tmp_path / name)
    monkeypatch.chdir(tmp_path)
    assert len(list(read_frames(name, 2))) == 2


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
def test_cut_off(tmp_path, suffix):
    path = film(tmp_path / f"clip.{suffix}")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    # An MP4's index comes last, so it is lost with the end.
    with pytest.raises(ImageError, match="none of it" if suffix == "mp4" else r"cut off at \d+\.\d s"):
        next(read_frames(path, 2))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a video"),
        (b"ffconcat version 1.0\nfile other.mp4\n", "not a video"),
        (b"\0\0\0\x10ftypisom\0\0\0\0", "damaged"),
    ],
)
def test_bad_files(tmp_path, content, message):
    (tmp_path / "clip.mp4").write_bytes(content)
    with pytest.raises(ImageError, match=f"clip.mp4: .*{message}"):
        next(read_frames(tmp_path / "clip.mp4", 2))


def test_ffmpeg_keeps_quiet(tmp_path):
    # In a new process, because writing the other tests' clips has fixed FFmpeg's log level in this one.
    (tmp_path / "clip.mp4").write_bytes(b"\0\0\0\x10ftypisom\0\0\0\0")
    script = (
        "from vlm_pipeline.images.readers.video import read_frames\n"
        "try: next(read_frames('clip.mp4', 2))\n"
        "except ValueError: print('refused')"
    )
    environment = {key: value for key, value in os.environ.items() if not key.startswith("OPENCV")}
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, stderr=subprocess.STDOUT
    )
    assert output == f"refused{os.linesep}".encode()


def test_clip_trimmed_without_re_encoding(tmp_path):
    path = film(tmp_path / "clip.mp4", 30)
    data = bytearray(path.read_bytes())
    (ticks_per_second,) = struct.unpack_from(">I", data, data.index(b"mdhd") + 16)
    struct.pack_into(">2I", data, data.index(b"elst") + 12, 2000, ticks_per_second)  # 2 s, from 1 s on
    path.write_bytes(data)
    frames = list(read_frames(path, 30))
    assert [frame.seconds for frame in frames] == pytest.approx(np.arange(20) / 10)
    assert frames[0].rgb[16, 8, 0] == pytest.approx(50, abs=5)


def test_only_local_files(tmp_path):
    with pytest.raises(ImageError, match="local files only"):
        next(read_frames("http://", 2))
    with pytest.raises(ImageError, match="no such file"):
        next(read_frames(tmp_path / "clip.mp4", 2))


@pytest.mark.parametrize("count", [0, MAX_FRAMES + 1])
def test_frame_limit(tmp_path, count):
    with pytest.raises(InputError, match="`frames`"):
        next(read_frames(tmp_path / "clip.mp4", count))


def test_pixel_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(pillow_formats, "MAX_PIXELS", 64 * 32 - 1)
    monkeypatch.setattr(isolation, "is_worker", lambda: True)  # so that it is read here, where the limit is low
    with pytest.raises(ImageError, match="64x32, over the limit"):
        next(read_frames(film(tmp_path / "clip.mp4", 3), 1))
