"""What the user wrote wins, and what only changes the export runs no model."""

import csv
import json
import os
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.runs.commands import read_rows, write_pictures, write_records
from tests.scripted import echo
from vlm_pipeline.runs.export.json_lines import JsonLinesFile
from vlm_pipeline.runs.export.sidecars import Sidecars

CAPTION = ("caption", "in", "--prompt", "é€")


@pytest.fixture(autouse=True)
def pictures(vlm):
    write_pictures("in", 2)


def table(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def captions(path):
    return [row["caption"] for row in (table if path.endswith(".csv") else read_rows)(path)]


def correct(path, wrong, right):
    """Saves as editors do, by replacing the file."""
    Path("draft").write_bytes(Path(path).read_bytes().replace(wrong.encode(), right.encode()))
    Path("draft").replace(path)


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
def test_a_correction_outlasts_new_files_a_new_prefix_and_a_changed_picture(vlm, output):
    vlm(*CAPTION, "-o", output)
    correct(output, "0,0,0 é€", "Mine")
    shutil.copy("in/01.png", "in/02.png")
    assert vlm(*CAPTION, "-o", output).asked == 1
    assert not list(Path().glob("out.old*"))
    assert not vlm(*CAPTION, "-o", output, "--prefix", "sks").asked
    assert captions(output) == ["Mine", "sks 1,0,0 é€", "sks 1,0,0 é€"]
    os.utime("in/00.png", (1, 1))
    assert "though their files have changed: 1" in vlm(*CAPTION, "-o", output).stderr
    assert captions(output) == ["Mine", "1,0,0 é€", "1,0,0 é€"]


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
@pytest.mark.posix
def test_a_correction_that_is_saved_during_a_run_is_kept(vlm, output):
    def correcting(prompt, options):
        correct(output, "0,0,0 é€", "Mine")
        return echo(prompt, options)

    vlm("caption", "in/00.png", *CAPTION[2:], "-o", output)
    vlm(*CAPTION, "-o", output, script=correcting)
    assert captions(output) == ["Mine", "1,0,0 é€"]


@pytest.mark.posix
def test_rows_go_on_into_a_file_that_an_editor_has_replaced(vlm, monkeypatch):
    def write_between_saves(exporter, outcome, write=JsonLinesFile.write):
        write(exporter, outcome)
        counts.append(len(read_rows("out.jsonl")))
        correct("out.jsonl", "é€", "Mine")

    counts = []
    monkeypatch.setattr(JsonLinesFile, "write", write_between_saves)
    vlm(*CAPTION, "-o", "out.jsonl")
    assert counts == [1, 2] and captions("out.jsonl") == ["0,0,0 Mine", "1,0,0 Mine"]


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
def test_an_overwrite_keeps_a_copy_only_of_what_a_person_wrote(vlm, output):
    vlm(*CAPTION, "-o", output)
    vlm(*CAPTION, "-o", output, "--overwrite")
    assert not list(Path().glob("out.old*"))
    correct(output, "0,0,0 é€", "Mine")
    assert vlm(*CAPTION, "-o", output, "--overwrite").asked == 2
    assert (captions(output)[0], captions(output.replace(".", ".old1."))[0]) == ("0,0,0 é€", "Mine")
    Path("theirs.csv").write_text("a,b")
    vlm(*CAPTION, "-o", "theirs.csv", "--overwrite")
    assert Path("theirs.old1.csv").read_text() == "a,b"


def test_another_format_runs_no_model_and_has_the_corrections(vlm):
    vlm(*CAPTION, "-o", "out.jsonl")
    correct("out.jsonl", "0,0,0 é€", "Mine")
    assert not vlm(*CAPTION, "-o", "out.csv", "--suffix", "!").asked
    assert captions("out.csv") == ["Mine", "1,0,0 é€!"]
    assert not vlm(*CAPTION, "-o", "out.csv").asked and captions("out.jsonl") == ["Mine", "1,0,0 é€"]
    assert vlm("caption", "in", "-o", "out.parquet", "--prompt", "other").asked == 2


@pytest.mark.parametrize("flags", [(), ("--overwrite",)])
def test_a_new_prefix_rewrites_only_vlms_own_sidecars_and_runs_no_model(vlm, flags):
    vlm(*CAPTION, "--sidecar", "--prefix", "old")
    Path("in/00.txt").write_text("Mine")
    assert not vlm(*CAPTION, "--sidecar", "--prefix", "new", *flags).asked
    assert [Path(f"in/0{number}.txt").read_text("utf-8") for number in (0, 1)] == ["Mine", "new 1,0,0 é€"]


def test_a_new_prefix_in_xmp_runs_no_model(vlm):
    vlm(*CAPTION, "--xmp", "--prefix", "old")
    assert not vlm(*CAPTION, "--xmp", "--prefix", "new", "--overwrite").asked
    assert "new 0,0,0" in Path("in/00.png.xmp").read_text("utf-8")


def test_sidecars_are_still_known_when_the_run_starts_from_a_wider_folder(vlm):
    vlm(*CAPTION, "--sidecar")
    write_pictures("more", 1)
    assert vlm("caption", ".", *CAPTION[2:], "--sidecar", "--prefix", "new").asked == 1
    assert Path("in/00.txt").read_text("utf-8") == "new 0,0,0 é€"


def test_a_deleted_sidecar_is_asked_for_again_and_one_written_meanwhile_is_kept(vlm):
    def writing(prompt, options):
        Path("in/00.txt").write_text("Mine")
        return echo(prompt, options)

    vlm(*CAPTION, "--sidecar")
    Path("in/00.txt").unlink()
    assert vlm(*CAPTION, "--sidecar", script=writing).asked == 1
    assert Path("in/00.txt").read_text() == "Mine"


def test_a_third_format_has_the_corrections_of_the_output_that_was_saved_last(vlm):
    vlm(*CAPTION, "-o", "out.csv")
    vlm(*CAPTION, "-o", "out.jsonl")
    os.utime("out.csv", (1, 1))
    correct("out.jsonl", "0,0,0 é€", "Mine")
    vlm(*CAPTION, "-o", "out.parquet")
    assert pq.read_table("out.parquet")["caption"][0].as_py() == "Mine"


def test_an_overwrite_that_stops_before_a_sidecar_is_written_replaces_it_next_time(vlm, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    Path("in/00.txt").write_text("Mine")
    Path("in/01.txt").write_text("Mine")
    with monkeypatch.context() as patch:
        patch.setattr(Sidecars, "put", stop)
        vlm(*CAPTION, "--sidecar", "--overwrite", status=130)
    vlm(*CAPTION, "--sidecar", "--overwrite")
    assert [Path(f"in/0{number}.txt").read_text("utf-8") for number in (0, 1)] == ["0,0,0 é€", "1,0,0 é€"]


def test_excel_reads_a_table_as_utf_8(vlm):
    vlm(*CAPTION, "-o", "out.csv")
    assert Path("out.csv").read_bytes().startswith(b"\xef\xbb\xbfpath,")


def test_a_table_that_a_spreadsheet_sorted_and_respelt_gives_only_its_real_edits(vlm):
    records = [{"id": "007", "query": "=a"}, {"id": "008", "query": "b"}]
    write_records("in.jsonl", records)
    batch = ("batch", "--input-file", "in.jsonl", "--choices", "a,b", "--review-below", 0.8, "-o")
    vlm(*batch, "out.csv")
    Path("out.csv").write_text(
        "sep=;\nid;query;output;confidence;review;checked by;error\n8;b;b;0,5;FALSE;Zoë;\n7;'=a;'=a;0,75;TRUE;;\n",
        "utf-16",
    )
    assert not vlm(*batch, "out.csv").asked and not list(Path().glob("out.old*"))
    vlm(*batch, "out.jsonl")
    said = {"probabilities": {"a": 0.75, "b": 0.25}}
    assert read_rows("out.jsonl") == [
        records[0] | said | {"output": "=a", "confidence": 0.75, "review": True},
        records[1] | said | {"output": "b", "confidence": 0.5, "review": False, "checked by": "Zoë"},
    ]


def test_a_nested_cell_of_parquet_is_corrected(vlm):
    flags, legs = ("caption", "in", "-o", "out.parquet", "--schema", "legs int"), lambda *_: ['{"legs": 4}']
    vlm(*flags, script=legs)
    rows = pq.read_table("out.parquet").to_pylist()
    pq.write_table(pa.Table.from_pylist([rows[0] | {"fields.legs": 3}, rows[1]]), "out.parquet")
    shutil.copy("in/01.png", "in/02.png")
    vlm(*flags, script=legs)
    assert pq.read_table("out.parquet")["fields.legs"].to_pylist() == [3, 4, 4]


def test_a_table_whose_edits_cannot_be_read_is_left_alone(vlm):
    vlm(*CAPTION, "-o", "out.csv")
    saved = Path("out.csv").read_bytes().decode("utf-8-sig").replace("0,0,0", "Mine").encode("cp1252")
    Path("out.csv").write_bytes(saved)
    assert "Cannot read your edits" in vlm(*CAPTION, "-o", "out.csv", status=2).stderr
    assert Path("out.csv").read_bytes() == saved


def test_a_row_that_an_edit_broke_is_set_aside(vlm):
    vlm(*CAPTION, "-o", "out.jsonl")
    correct("out.jsonl", '"0,0,0 é€"', "Mine")
    assert vlm(*CAPTION, "-o", "out.jsonl").asked == 1
    assert "Mine" in Path("out.old1.jsonl").read_text("utf-8")


def test_a_failed_row_can_be_filled_in(vlm):
    Path("in/00.png").write_bytes(b"")
    vlm(*CAPTION, "-o", "out.jsonl", status=1)
    filled = {"path": "in/00.png", "caption": "Mine"}
    write_records("out.jsonl", [filled, json.loads(Path("out.jsonl").read_bytes().splitlines()[1])])
    vlm(*CAPTION, "-o", "out.jsonl")
    assert read_rows("out.jsonl")[0] == filled
