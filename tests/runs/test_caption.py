import csv
import json
import os
from html.parser import HTMLParser
from pathlib import Path
from threading import Barrier

import pyarrow.parquet as pq
import pytest
from PIL import Image

import vlm_pipeline as vp
from tests.runs.commands import read_rows, with_slashes, write_pictures
from tests.scripted import scripted_pipeline
from vlm_pipeline.metadata.sidecar_names import SidecarNames


def saying(*pieces):
    return lambda *_: pieces


def test_files_folders_and_globs_give_each_picture_once_in_the_order_given(vlm):
    write_pictures("a", 2)
    write_pictures("a/deep", 1)
    write_pictures("b", 2)
    Path("a/notes.docx").touch()
    Path("a/._00.png").touch()
    done = vlm("caption", "b/*1.png", "a", "./a/00.png", "--prompt", "{folder}/{name} {other}")
    assert [(row["path"], row["caption"]) for row in done.rows] == [
        ("b/01.png", "1,0,0 b/01 {other}"),
        ("a/00.png", "0,0,0 a/00 {other}"),
        ("a/01.png", "1,0,0 a/01 {other}"),
        ("a/deep/00.png", "0,0,0 deep/00 {other}"),
    ]
    assert list(done.rows[0]) == ["path", "caption", "finish_reason", "prompt_tokens", "completion_tokens"]
    assert "1 .docx" in done.stderr and "4 done" in done.stderr


def test_a_bad_file_is_a_row_and_only_it_is_tried_again(vlm):
    write_pictures("in", 3)
    whole = Path("in/01.png").read_bytes()
    Path("in/01.png").write_bytes(b"not a picture")
    assert "1 failed" in vlm("caption", "in", "-o", "out.jsonl", status=1).stderr
    assert ["error" in row for row in read_rows("out.jsonl")] == [False, True, False]
    Path("in/01.png").write_bytes(whole)
    assert vlm("caption", "in", "-o", "out.jsonl").asked == 1
    assert [row["caption"][0] for row in read_rows("out.jsonl")] == ["0", "1", "2"]


def test_an_empty_caption_is_an_error_and_gets_no_sidecar(vlm):
    write_pictures("in", 1)
    done = vlm("caption", "in", "--sidecar", "--prefix", "sks", script=saying(" ", "."), status=1)
    assert "empty caption" in done.stderr
    assert not Path("in/00.txt").exists()


@pytest.mark.parametrize(
    ("flags", "pieces", "caption"),
    [
        (["--style", "detailed", "--max-new-tokens", 2], ["A cat.", " It is sle", "eping."], "A cat."),
        (["--style", "short"], ["Dr. Lee pays 3.50 here.", " More."], "Dr. Lee pays 3.50 here."),
        (["--style", "short"], ["A 12 oz. can on a No. 5 bus.", " 2 men."], "A 12 oz. can on a No. 5 bus."),
        (["--style", "short", "--prompt", "Say."], ['A "Stop!" sign.', " More."], 'A "Stop!" sign.'),
        (["--style", "alt-text", "--max-new-tokens", 1], ["A cat that is sle", "eping."], "A cat that is"),
        (["--style", "tags", "--max-new-tokens", 1], ["Cat, bowl, cat, and rug, win", "dow"], "cat, bowl, rug"),
        (["--prefix", "sks,", "--suffix", ", photo"], ["a cat"], "sks, a cat, photo"),
        (["--schema", "kind"], ['{"kind": "cat"}'], '{"kind": "cat"}'),
    ],
)
def test_captions_are_tidied(vlm, flags, pieces, caption):
    write_pictures("in", 1)
    assert vlm("caption", "in", *flags, script=saying(*pieces)).rows[0]["caption"] == caption


@pytest.mark.parametrize("name", ["scan.pdf", "scan.tiff"])
def test_a_document_gets_a_row_and_a_sidecar_for_each_page(vlm, name):
    first, *others = (Image.new("L", (64, 64), shade) for shade in (0, 100, 200))
    first.save(name, save_all=True, append_images=others)
    vlm("caption", name, "--pages", "1,3", "--sidecar", "-o", "out.jsonl")
    assert [row["page"] for row in read_rows("out.jsonl")] == [1, 3]
    assert sorted(path.name for path in Path().glob("*.txt")) == ["scan-page1.txt", "scan-page3.txt"]
    assert vlm("caption", name, "-o", "out.jsonl").asked == 1
    shades = {row["page"]: int(row["caption"].split(",")[0]) for row in read_rows("out.jsonl")}
    assert shades == pytest.approx({1: 0, 2: 100, 3: 200}, abs=5)
    assert "no page 4" in vlm("caption", name, "--pages", "4", status=1).rows[0]["error"]


def test_sidecars_are_kept_unless_overwritten(vlm):
    write_pictures("in", 2)
    Path("in/00.txt").write_text("mine")
    os.utime("in/00.txt", (1, 1))
    assert vlm("caption", "in", "--sidecar", "--prompt", "first").asked == 1
    assert "were written with --prompt" in vlm("caption", "in", "--sidecar", "--prompt", "second").stderr
    assert [Path(f"in/0{number}.txt").read_text() for number in (0, 1)] == ["mine", "1,0,0 first"]
    vlm("caption", "in", "--sidecar", "--prompt", "second", "--overwrite")
    assert [Path(f"in/0{number}.txt").read_text() for number in (0, 1)] == ["0,0,0 second", "1,0,0 second"]
    assert sorted(path.name for path in Path("in").iterdir()) == [".vlm-old", "00.png", "00.txt", "01.png", "01.txt"]
    assert {path.name: path.read_text() for path in Path("in/.vlm-old").iterdir()} == {"00.old1.txt": "mine"}


def test_a_shared_sidecar_is_refused_before_anything_is_written(vlm):
    write_pictures("in", 2)
    Image.new("RGB", (8, 8)).save("in/01.jpg")
    assert "in/01.jpg and in/01.png would share" in vlm("caption", "in", "--sidecar", status=2).stderr
    assert not list(Path("in").glob("*.txt"))


def test_a_sidecar_never_replaces_the_prompt_file(vlm):
    write_pictures("in", 1)
    Path("in/00.txt").write_text("What?")
    vlm("caption", "in", "--sidecar", "--overwrite", "--prompt-file", "in/00.txt", status=2)
    assert Path("in/00.txt").read_text() == "What?"


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+1", "@SUM(A1)"])
def test_a_formula_stays_text_in_csv(vlm, text):
    write_pictures("=in", 1)
    vlm("caption", "=in", "-o", "out.csv", "--prompt", "?", script=saying(text, ', "é"\nnext'))
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        [row] = csv.DictReader(file)
    assert (row["path"], row["caption"]) == (f"'=in{os.sep}00.png", f'\'{text}, "é"\nnext')


def test_parquet_has_typed_columns_and_one_for_each_field(vlm):
    write_pictures("in", 1)
    vlm("caption", "in", "-o", "out.parquet", "--schema", "legs int", script=saying('{"legs": 4}'))
    [row] = pq.read_table("out.parquet").to_pylist()
    assert (row["path"], row["fields.legs"], row["completion_tokens"], row["error"]) == (
        f"in{os.sep}00.png",
        4,
        1,
        None,
    )


@pytest.mark.posix
def test_markup_stays_text_in_the_report(vlm):
    markup, tags, texts = '<script>alert("é")</script>', [], []
    write_pictures("<b>", 2)
    Path("<b>/01.png").write_bytes(b"")
    vlm("caption", "<b>", "--prompt", "Say.", "--report", "page.html", script=saying(markup), status=1)
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(Path("page.html").read_text("utf-8"))
    assert {markup, "<b>/00.png", "<b>/01.png"} <= set(texts)
    assert tags.count("img") == 1 and not {"script", "b"} & set(tags)


def test_a_report_takes_a_row_whose_confidence_was_typed_over(vlm):
    write_pictures("in", 1)
    arguments = ("caption", "in", "--prompt", "Cat?", "--choices", "yes,no", "-o", "out.jsonl", "--report", "page.html")
    vlm(*arguments)
    Path("out.jsonl").write_text(json.dumps(read_rows("out.jsonl")[0] | {"confidence": "sure"}) + "\n")
    assert not vlm(*arguments).asked


def test_a_workbook_among_the_pictures_is_not_reported_as_passed_over(vlm):
    write_pictures("in", 1)
    for _ in range(2):
        assert "Passed over" not in vlm("caption", "in", "--prompt", "Say.", "-o", "in/out.xlsx").stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing"], "No file or folder matches"),
        (["in", "-o", "in/00.png", "--overwrite"], "Cannot tell the format"),
        (["in", "--report", "mine.html"], "is not a report"),
        (["in", "--pages", "1"], "there are none"),
        (["in", "--schema", "kind", "--prefix", "sks"], "would break the JSON"),
        (["in", "--ray-address", "auto"], "needs --runner ray"),
    ],
)
def test_bad_usage_is_refused_before_the_model_is_asked(vlm, arguments, cause):
    write_pictures("in", 1)
    Path("mine.html").write_text("mine")
    done = vlm("caption", *arguments, status=2)
    assert cause in done.stderr and not done.asked


def test_the_python_iterator_gives_the_rows_of_the_command(vlm):
    write_pictures("in", 9)
    model = vp.Model(scripted_pipeline())
    assert with_slashes(model.caption("in", style="tags")) == vlm("caption", "in", "--style", "tags").rows
    with pytest.raises(vp.InputError, match="No file or folder"):
        model.caption("missing")


def test_requests_are_decoded_together(tmp_path):
    write_pictures(tmp_path, 8)
    together = Barrier(4, timeout=60)

    def script(*_):
        together.wait()
        return ["A cat."]

    rows = vp.Model(scripted_pipeline(script, batch_size=4)).caption(tmp_path)
    assert [row.get("caption") for row in rows] == ["A cat."] * 8


def test_real_captions_belong_to_their_pictures(model, samples):
    cat, coffee = model.caption([samples / "chelsea.png", samples / "coffee.png"], detail="low", max_new_tokens=24)
    assert "cat" in cat["caption"].lower() and "cup" in coffee["caption"].lower()


def test_names_that_differ_in_case_clash_only_on_a_disk_that_ignores_it(vlm):
    write_pictures("in", 2)
    Path("in/00.png").rename("in/A.jpg")
    Path("in/01.png").rename("in/a.png")
    if not Path("in/a.JPG").exists():
        assert vlm("caption", "in", "--sidecar").asked == 2
        for name in ("A.PNG", "a.JPG"):  # as such a disk would have it
            Path("in", name).hardlink_to(Path("in", name.swapcase()))
    assert "would share" in vlm("caption", "in/A.jpg", "in/a.png", "--sidecar", "--overwrite", status=2).stderr
    assert [file.has_namesake for file in SidecarNames().files("in/A.jpg")] == [True]
