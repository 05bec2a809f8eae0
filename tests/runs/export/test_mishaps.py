"""Mistakes and accidents that must cost a long run nothing."""

import errno
import os
from pathlib import Path

import platformdirs
import pytest
from PIL import Image

import vlm_pipeline as vp
from tests.runs.commands import command, has_rows, read_rows, write_pictures, write_records
from tests.scripted import scripted_pipeline


@pytest.fixture(autouse=True)
def pictures(vlm):
    write_pictures("p", 3)


def sidecars():
    return [path.read_text() for path in sorted(Path("p").glob("*.txt"))]


def refuse_sidecar(patch, name, code):
    replace = Path.replace

    def refusing(draft, target):
        if Path(target).name == name:
            raise OSError(code, os.strerror(code))
        return replace(draft, target)

    patch.setattr(Path, "replace", refusing)


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
def test_an_unusable_option_stops_the_run_and_overwrites_nothing(vlm, output):
    caption = ("caption", "p", "-o", output, "--sidecar")
    vlm(*caption)
    before = Path(output).read_bytes(), sidecars()
    assert "--image-background" in vlm(*caption, "--overwrite", "--image-background", "0,0,0", status=2).stderr
    assert (Path(output).read_bytes(), sidecars()) == before
    resumed = vlm(*caption)
    assert resumed.asked == 0
    assert "written with" not in resumed.stderr


def test_an_unwritable_sidecar_spares_the_others_and_is_made_later(vlm, monkeypatch):
    caption = ("caption", "p", "-o", "out.jsonl", "--sidecar")
    with monkeypatch.context() as patch:
        refuse_sidecar(patch, "00.txt", errno.EACCES)
        assert "00.txt" in vlm(*caption, status=1).stderr
    assert len(sidecars()) == 2
    assert vlm(*caption).asked == 0
    assert len(sidecars()) == 3


def test_a_full_disk_stops_the_sidecars(vlm, monkeypatch):
    refuse_sidecar(monkeypatch, "00.txt", errno.ENOSPC)
    assert "Error: Cannot write" in vlm("caption", "p", "--sidecar", status=1).stderr


def test_a_read_only_folder_costs_no_answers(vlm, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path).name != "p")
    assert vlm("caption", "p", "--sidecar", status=1).asked == 0


@pytest.fixture
def old_sidecars(vlm):
    vlm("caption", "p", "--sidecar", "--prompt", "old")
    for path in Path("p").glob("*.txt"):
        os.utime(path, (1, 1))


def test_a_stopped_overwrite_of_sidecars_goes_on(vlm, old_sidecars):
    with pytest.MonkeyPatch.context() as patch:
        refuse_sidecar(patch, "02.txt", errno.ENOSPC)
        vlm("caption", "p", "--sidecar", "--prompt", "new", "--overwrite", status=1)
    assert sidecars()[2].endswith("old")
    assert "Carrying on" in vlm("caption", "p", "--sidecar", "--prompt", "new", "--overwrite").stderr
    assert all(text.endswith("new") for text in sidecars())


def test_overwriting_again_does_only_the_sidecar_whose_picture_failed(vlm, old_sidecars):
    overwrite, picture = ("caption", "p", "--sidecar", "--prompt", "new", "--overwrite"), Path("p/01.png").read_bytes()
    Path("p/01.png").write_bytes(b"not a picture")
    assert "has not replaced: 1" in vlm(*overwrite, status=1).stderr
    Path("p/01.png").write_bytes(picture)
    assert vlm(*overwrite).asked == 1
    assert all(text.endswith("new") for text in sidecars())


@pytest.mark.parametrize("blank", [b"", b"\n", b"\xef\xbb\xbf \r\n"])
def test_a_blank_sidecar_is_written(vlm, blank):
    Path("p/00.txt").write_bytes(blank)
    vlm("caption", "p", "--sidecar", "--prompt", "new")
    assert sidecars()[0] == "0,0,0 new"


@pytest.mark.parametrize("flag", ["--sidecar", "--xmp"])
def test_sidecars_are_written_and_resumed_beside_a_read_only_model_store(vlm, monkeypatch, flag):
    home, may_access = Path("home").absolute(), os.access
    home.mkdir()
    monkeypatch.setattr(os, "access", lambda path, *rest, **more: path != home and may_access(path, *rest, **more))
    monkeypatch.setattr(platformdirs, "user_cache_dir", lambda *_, **__: str(home.with_name("cache")))
    assert vlm("caption", "p", flag).asked > 0
    assert vlm("caption", "p", flag).asked == 0
    assert not any(home.iterdir())


def test_sidecar_runs_that_share_a_folder_exclude_each_other(vlm, start):
    write_pictures("p/inner", 1)
    write_pictures("other", 1)
    arguments = command("caption", "p", "--sidecar", "-o", "out.jsonl")
    first = start(arguments, has_rows("out.jsonl", 1), env=os.environ | {"HANG_AT": "0,0,0"})
    assert "Another run" in vlm("caption", "p/inner", "--sidecar", status=2).stderr
    assert vlm("caption", "other", "--sidecar").asked == 1
    first.kill()
    first.wait()
    assert vlm("caption", "p/inner", "--sidecar").asked == 1


def test_an_overwrite_that_gets_no_answer_keeps_the_earlier_ones(vlm):
    write_records("in.jsonl", [{"other": "a"}, {"query": "b", "image": "p/00.png"}])
    batch = ("batch", "--input-file", "in.jsonl", "-o", "out.jsonl")
    vlm(*batch, status=1)
    rows = read_rows("out.jsonl")
    vlm(*batch, "--overwrite", "--image-background", "0,0,0", status=2)
    assert read_rows("out.jsonl") == rows
    assert "out.old1.jsonl" in vlm(*batch, "--overwrite", "--input-key", "qeury", status=1).stderr
    assert read_rows("out.old1.jsonl") == rows


def test_a_limit_can_be_raised_for_failed_rows_only(vlm):
    write_records("in.jsonl", [{"query": "a"}, {"query": "b c d"}])
    batch = ("batch", "--input-file", "in.jsonl", "-o", "out.jsonl", "--choices", "a,b", "--max-new-tokens")
    assert "Raise --max-new-tokens" in vlm(*batch, 2, status=1).stderr
    vlm(*batch, 1, status=2)
    resumed = vlm(*batch, 9)
    assert resumed.asked == 1
    assert "--max-new-tokens 2" in resumed.stderr
    vlm(*batch, 20, status=2)


def test_the_default_style_may_be_spelt_out(vlm):
    vlm("caption", "p", "-o", "out.jsonl")
    assert vlm("caption", "p", "-o", "out.jsonl", "--style", "short").asked == 0


def test_choices_keep_their_probability(vlm):
    assert vlm("caption", "p", "--choices", "a,b").rows[0]["confidence"] == 0.75
    write_records("in.jsonl", [{"query": "a", "probability": 1}])
    batch = ("batch", "--input-file", "in.jsonl", "-o", "out.jsonl", "--choices", "a,b")
    vlm(*batch)
    said = {"output": "a", "confidence": 0.75, "probabilities": {"a": 0.75, "b": 0.25}}
    assert read_rows("out.jsonl") == [{"query": "a", "previous_probability": 1} | said]
    assert vlm(*batch).asked == 0


def test_pages_are_chosen_from_what_each_document_has(vlm):
    page = Image.new("RGB", (8, 8))
    page.save("two.pdf", save_all=True, append_images=[page])
    assert [row["page"] for row in vlm("caption", "two.pdf", "--pages", "1-3").rows] == [1, 2]
    assert "no page 3" in vlm("caption", "two.pdf", "--pages", "3", status=1).stderr

    model = vp.Model(scripted_pipeline())
    assert len(model.ask("?", ["p/00.png", "two.pdf"], pages="2").images) == 2
    with pytest.raises(vp.InputError, match="no page 2"):
        model.ask("?", ["p/00.png", "p/01.png"], pages="2")


@pytest.mark.posix
def test_odd_names_are_files_and_unknown_endings_are_refused(vlm):
    Path("p/00.png").rename("~cat.png")
    refused = vlm("caption", "~cat.png", "-o", "out.ods", status=2)
    assert "one of .jsonl, .csv" in refused.stderr and not refused.asked and not list(Path().glob("*out.ods*"))
    vlm("caption", "~cat.png", "-o", "~out.jsonl")
    assert read_rows("~out.jsonl")[0]["caption"].startswith("0,0,0")
    assert vp.read_image("~cat.png").shape == (8, 8, 3)


def test_python_warns_of_files_that_are_passed_over(caplog):
    Path("p/00.png").rename("p/nameless")
    assert len(list(vp.Model(scripted_pipeline()).caption("p"))) == 2
    assert "Passed over" in caplog.text
