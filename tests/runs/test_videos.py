import json
import time
from pathlib import Path

import openpyxl
import pytest

import vlm_pipeline as vp
from tests.images.footage import record, slides, view, with_figure, with_noise
from tests.runs.commands import write_pictures
from tests.scripted import scripted_pipeline
from vlm_pipeline.runs.rows import place_of


def saying(text):
    return lambda *_: [text]


def test_a_row_for_each_scene(vlm):
    slides("clip.mp4")
    rows = vlm("caption", "clip.mp4", "--prompt", "Which?", "--report", "sheet.html").rows
    assert [(row["start"], row["end"], row["time"]) for row in rows] == [(0, 2, 1), (2, 4, 3), (4, 6, 5)]
    colours = [float(row["caption"].split(",")[0]) for row in rows]
    assert colours == pytest.approx([view(seed)[..., 2].mean() for seed in range(3)], abs=4)
    sheet = Path("sheet.html").read_text()
    assert sheet.count("<img") == 3 and "clip.mp4, 0:02 to 0:04" in sheet


def test_a_scene_is_asked_for_yes_or_no(vlm):
    slides("clip.mp4", 1)
    (row,) = vlm("caption", "clip.mp4", "--prompt", "Anyone?", "--choices", "yes,no").rows
    assert row["caption"].endswith(" Anyone? Answer yes or no.") and row["probabilities"]["yes"] == 0.75


def test_unchanged_spans_are_encoded_once(tmp_path):
    room = view(0)
    path = record(tmp_path / "door.mp4", 13, lambda at: with_noise(with_figure(room, 99) if 7 <= at < 8 else room))

    def encoding(prompt, options):
        pipeline.embed(prompt[-1].parts[0])
        return ["Yes."]

    pipeline = scripted_pipeline(encoding)
    encode = pipeline.vision.encoder.encode
    pipeline.vision.encoder.encode = lambda *arguments: time.sleep(0.1) or encode(*arguments)  # So requests overlap.
    rows = list(vp.Model(pipeline).caption(path.read_bytes(), every=3, prompt="Who?", detail="low"))
    assert place_of(rows[1]).startswith(", 0:03 to ")
    assert [(row["start"], row["end"]) for row in rows] == [(0, 3), (3, 6), (6, 9), (9, 12), (12, 13)]
    assert 7 <= rows[2]["time"] < 8
    assert pipeline.vision.encoder.calls == 3


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("clip.srt", "1\n00:00:00,000 --> 00:00:02,000\nA <\u2060b>.\n\u2060\n1 --\u2060> 2.\n\n2\n"),
        ("clip.vtt", "WEBVTT\n\n00:00:00.000 --> 00:00:02.000\nA &lt;b&gt;.\n\u2060\n1 --&gt; 2.\n\n00:00:02.000"),
    ],
)
def test_subtitles_resume_and_keep_edits(vlm, name, start):
    slides("clip.mp4")
    command = ("caption", "clip.mp4", "--prompt", "What?", "-o")
    assert vlm(*command, name, script=saying("A <b>.\n\n1 --> 2.")).asked == 3
    text = Path(name).read_text("utf-8")
    assert text.startswith(start)
    Path(name).write_text(text.replace("2.\n\n", "2.\n"), "utf-8")
    assert "Cannot read your edits" in vlm(*command, name, status=2).stderr
    Path(name).write_text(text.replace("A ", "Änne ", 1), "utf-8-sig", newline="\r\n")
    assert vlm(*command, name).asked == vlm(*command, "clip.jsonl").asked == 0
    captions = [json.loads(line)["caption"] for line in Path("clip.jsonl").read_bytes().splitlines()]
    assert captions == ["Änne <b>.\n\n1 --> 2.", *["A <b>.\n\n1 --> 2."] * 2]


def test_a_workbook_keeps_the_edit_of_the_first_scene(vlm):
    slides("clip.mp4")
    vlm("caption", "clip.mp4", "-o", "clip.xlsx")
    book = openpyxl.load_workbook("clip.xlsx")
    book.active.cell(2, [cell.value for cell in book.active[1]].index("caption") + 1, "Mine.")
    book.save("clip.xlsx")
    assert vlm("caption", "clip.mp4", "-o", "clip.srt").asked == 0
    assert Path("clip.srt").read_text().splitlines()[2] == "Mine."


def test_videos_in_folders_are_taken_on_request(vlm):
    write_pictures("in", 1)
    slides("in/a.mp4"), slides("in/b.mkv", 2)
    plain = vlm("caption", "in")
    assert len(plain.rows) == 1 and "passed over: 2. Add --videos" in plain.stderr
    assert len(vlm("caption", "in", "--videos").rows) == 6
    assert len(vlm("caption", "in/*.mp4").rows) == 3
    assert "there are none" in vlm("caption", "in", "--every", 2, status=2).stderr
    assert "one video" in vlm("caption", "in", "--videos", "-o", "all.srt", status=2).stderr
    assert "no place for a video" in vlm("caption", "in/b.mkv", "--xmp", status=1).stderr


def test_a_sidecar_is_subtitles_and_spares_a_persons(vlm):
    slides("a.mp4"), slides("b.mp4", 2)
    Path("b.srt").write_text("Mine.")
    vlm("caption", "a.mp4", "b.mp4", "--sidecar", script=saying("A wall."))
    assert Path("a.srt").read_text().count("A wall.") == 3 and Path("b.srt").read_text() == "Mine."
    assert vlm("caption", "a.mp4", "b.mp4", "--sidecar", "--prefix", "Look: ").asked == 0
    assert Path("a.srt").read_text().count("Look: ") == 3 and Path("b.srt").read_text() == "Mine."


def test_a_cut_off_video_gives_its_scenes_and_says_where_it_ends(vlm):
    path = slides(Path("clip.mkv"), 6, 6)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    *scenes, last = vlm("caption", path, status=1).rows
    assert 3 <= len(scenes) <= 4 and all("caption" in row for row in scenes)
    assert f"cut off at {scenes[-1]['end']:.1f} s" in last["error"]
    assert place_of(last).startswith(", from 0:")
