import csv
import os
import subprocess
from pathlib import Path

import pytest

from tests.runs.commands import command, read_rows, write_pictures, write_records

TABLE = 'query,image,note\n"Größe, bitte",in/00.png,007\n"two\nlines",,\n'
SEMICOLONS = TABLE.replace("query,image,", "query;image;").replace('",in/00.png,', '";in\\00.png;').replace(",,", ";;")
SAVED = {
    "clean": TABLE.encode(),
    "excel": TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
    "semicolons": f"sep=;\n{SEMICOLONS}".encode(),
    "unicode text": SEMICOLONS.replace(";", "\t").encode("utf-16"),
    "a title and empty rows": f"My questions,,\n,,\n{TABLE.replace('query', 'Query')},,\n".encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_gives_the_same_rows_however_it_was_saved(vlm, form):
    write_pictures("in", 1)
    Path("in.csv").write_bytes(SAVED[form])
    rows = vlm("batch", "--input-file", "in.csv").rows
    assert [(row["output"], row["note"]) for row in rows] == [("0,0,0 Größe, bitte", "007"), ("two lines", "")]
    assert [row["path"] for row in vlm("caption", "in.csv").rows] == ["in/00.png"]


def test_a_code_page_is_named_and_not_guessed(vlm):
    Path("in.csv").write_bytes("query\ncafé\n".encode("cp1252"))
    assert "--input-encoding cp1252" in vlm("batch", "--input-file", "in.csv", status=1).rows[0]["error"]
    assert vlm("batch", "--input-file", "in.csv", "--input-encoding", "cp1252").rows[0]["output"] == "café"


@pytest.mark.parametrize(
    ("table", "cause"),
    [("question\nhi\n", "no column 'query'"), ("query,photo\nhi,a.jpg\n", "--image-key photo"), ("PK\3\4", "workbook")],
)
def test_a_table_that_cannot_be_used(vlm, table, cause):
    Path("in.csv").write_text(table)
    assert cause in vlm("batch", "--input-file", "in.csv", status=2).stderr


def test_system_folders_and_the_raw_half_of_a_pair_are_left_out(vlm):
    for folder in ("in", "in/@eaDir", "in/#recycle"):
        write_pictures(folder, 1)
    Path("in/00.png").rename("in/a.JPG")
    Path("in/a.CR2").touch()
    done = vlm("caption", "in", "--sidecar")
    assert [path.as_posix() for path in Path().rglob("*.txt")] == ["in/a.txt"] and "@eaDir" in done.stderr


def test_a_run_resumes_in_any_locale(vlm):
    write_pictures("año", 2)
    vlm("caption", "año", "-o", "out.jsonl", "--prompt", "¿{folder}?")
    whole = Path("out.jsonl").read_bytes()
    Path("out.jsonl").write_bytes(whole.splitlines(keepends=True)[0])
    plain = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run(
        command("caption", "año", "-o", "out.jsonl", "--prompt", "¿{folder}?"), env=plain, capture_output=True
    )
    assert b"1 of 2 are already done" in done.stderr and Path("out.jsonl").read_bytes() == whole


def test_a_file_that_cannot_be_written_is_named(vlm):
    resource = pytest.importorskip("resource", reason="Windows cannot limit a file's size")
    write_records("in.jsonl", [{"query": "word " * 100}] * 40)
    done = subprocess.run(
        command("batch", "--input-file", "in.jsonl", "-o", "out.jsonl"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000)),
        capture_output=True,
    )
    assert done.returncode == 1 and b"out.jsonl" in done.stderr and b"Free some space" in done.stderr


def test_confidence_and_review_reach_tables_and_leave_a_records_own_alone(vlm):
    write_records("in.jsonl", [{"query": "yes", "confidence": "mine"}, {"query": "yes"}])
    flags = ("batch", "--input-file", "in.jsonl", "--choices", "yes,no", "--review-below", 0.8)
    assert "2 marked for review" in vlm(*flags, "-o", "out.csv").stderr
    own, plain = csv.DictReader(Path("out.csv").read_text().splitlines())
    assert (own["confidence"], own["output_confidence"], plain["confidence"]) == ("mine", "0.75", "0.75")
    assert (plain["probabilities.no"], plain["review"]) == ("0.25", "true")
    vlm(*flags, "-o", "out.jsonl")
    assert vlm(*flags, "-o", "out.jsonl").asked == 0 and len(read_rows("out.jsonl")) == 2
