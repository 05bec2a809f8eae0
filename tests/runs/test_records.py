import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.runs.commands import command, parse_rows, read_rows, write_pictures, write_records
from vlm_pipeline.runs.inputs.jsonl import MAX_DEPTH
from vlm_pipeline.runs.inputs.lists import MAX_LINE_CHARACTERS

BATCH = ("batch", "--input-file", "in.jsonl")
RECORDS = [{"id": 1, "query": "Grüße 猫 🐈", "more": {"a": [1.5, None]}}, {"query": "two", "note": "a\u2028b"}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
CLEAN = "".join(f"{line}\n" for line in LINES)
SAVED = {
    "clean": CLEAN.encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "blank lines": ("\n" + CLEAN.replace("\n", "\n \n\n")).encode(),
    "no last newline": CLEAN.rstrip().encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "joined files": b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES) + b"\x1a",
    "array": json.dumps(RECORDS).encode(),
    "indented array in utf-16": json.dumps(RECORDS, indent=2).encode("utf-16"),
    "indented objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_records_keep_their_fields_and_places_however_they_were_saved(vlm, form):
    Path("in.jsonl").write_bytes(SAVED[form])
    assert vlm(*BATCH).rows == [record | {"output": record["query"]} for record in RECORDS]


def test_an_array_longer_than_one_read_loses_no_record(vlm):
    records = [{"id": number, "query": "é" * 5000} for number in range(40)]
    Path("in.jsonl").write_text(json.dumps(records, ensure_ascii=False), "utf-8")
    assert [row["id"] for row in vlm(*BATCH).rows] == list(range(40))


def test_an_array_that_was_cut_short_is_refused(vlm):
    Path("in.jsonl").write_text(f"[\n{LINES[0]},\n", "utf-8")
    assert "not closed" in vlm(*BATCH, status=2).stderr


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"question": "x"}', "Line 3 has no field 'query' (its fields: question)"),
        (b'{"query": 5}', "Line 3 has no text"),
        (b'{"query": "x", "image": 5}', "Line 3 has no path"),
        (b'{"query": "x", "image": "missing.png"}', "missing.png"),
        (b'{"query": "x', "Line 3 is not JSON"),
        (b'"x"', "Line 3 is not a JSON object"),
        (b'{"query": "caf\xe9"}', "Line 3 is not Unicode"),
        (b'{"query": "x", "a": %s}' % (b"[" * MAX_DEPTH + b"]" * MAX_DEPTH), "Line 3 is nested"),
        (b'{"query": "%s"}' % (b"word " * 600), "context holds 512"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_a_row_and_the_run_goes_on(vlm, line, cause):
    Path("in.jsonl").write_bytes(b'{"query": "a"}\n\n%s\n{"query": "b"}\n' % line)
    first, bad, last = vlm(*BATCH, status=1).rows
    assert (first["output"], last["output"]) == ("a", "b")
    assert cause in bad["error"] and "output" not in bad


def test_the_line_limit_is_exact_and_spoils_only_its_line(vlm):
    padding = MAX_LINE_CHARACTERS - len(json.dumps({"query": "a", "pad": ""}))
    write_records("in.jsonl", [{"query": "a", "pad": "x" * size} for size in (padding, padding + 1, 0)])
    longest, over, last = vlm(*BATCH, status=1).rows
    assert longest["output"] == last["output"] == "a"
    assert f"Line 2 is over {MAX_LINE_CHARACTERS:,} characters" in over["error"]


def test_images_are_found_beside_the_input_file(vlm):
    write_pictures("data", 3)
    images = ["01.png", ["02.png", ".\\00.png"], None]
    write_records("data/in.jsonl", [{"q": "x", "photo": each} for each in images])
    done = vlm("batch", "--input-file", "data/in.jsonl", "--input-key", "q", "--image-key", "photo")
    assert [row["output"] for row in done.rows] == ["1,0,0 x", "2,0,0 0,0,0 x", "x"]


def test_a_likely_image_field_is_not_passed_over_in_silence(vlm):
    write_records("in.jsonl", [{"query": "x", "image_path": "a.png"}])
    result = vlm(*BATCH, status=1)
    assert "--image-key image_path" in result.stderr
    assert result.asked == 0
    write_records("in.jsonl", [{"query": "x", "image_path": "a.png", "image": None}])
    assert vlm(*BATCH).asked == 1
    assert "Check --image-key" in vlm(*BATCH, "--image-key", "photo", status=2).stderr


def test_tagged_output_is_not_closed_when_it_was_cut(vlm):
    write_records("in.jsonl", [{"query": "a b"}, {"query": "a b c"}])
    done = vlm(*BATCH, "--output-style", "tagged", "--output-max-tokens", 2)
    assert [row["output"] for row in done.rows] == ["<s>a b</s>", "<s>a b"]


def test_the_defaults_and_raw_reach_the_decoder(vlm):
    def script(prompt, options):
        return [f"{type(prompt).__name__} {options.max_new_tokens} {options.temperature}"]

    write_records("in.jsonl", [{"query": "a"}, {"query": "b", "image": "b.png"}])
    text, pictured = vlm(*BATCH, "--raw", script=script, status=1).rows
    assert text["output"] == "RawPrompt 2048 0.0" and "Drop --raw" in pictured["error"]


def test_fields_named_like_results_are_kept(vlm):
    write_records("in.jsonl", [{"query": "a", "output": "old", "error": None}])
    vlm(*BATCH, "-o", "out.jsonl")
    assert read_rows("out.jsonl") == [{"query": "a", "previous_output": "old", "previous_error": None, "output": "a"}]
    assert not vlm(*BATCH, "-o", "out.jsonl").asked


@pytest.mark.parametrize("output", ["-", "out.jsonl", "out.csv"])
def test_output_is_utf_8_under_an_ascii_locale(vlm, output):
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": "ascii"}
    arguments = command("batch", "--input-file", "-", "-o", output)
    done = subprocess.run(arguments, input=CLEAN.encode(), env=os.environ | ascii_only, capture_output=True, check=True)
    written = done.stdout if output == "-" else Path(output).read_bytes()
    assert written.count("Grüße 猫 🐈".encode()) == 2


@pytest.mark.linux
def test_file_names_are_utf_8_under_an_ascii_locale(vlm):
    write_pictures("猫", 1)
    write_records("in.jsonl", [{"query": "x", "image": "猫/00.png"}])
    ascii_only = os.environ | {"LC_ALL": "C"}

    def run(*arguments):
        return subprocess.run(command(*arguments), env=ascii_only, capture_output=True, check=True).stdout

    [row] = parse_rows(run("caption", "猫", "--prompt", "é {folder}", "--suffix", "ü"))
    assert (row["path"], row["caption"]) == ("猫/00.png", "0,0,0 é 猫 ü")
    assert parse_rows(run(*BATCH))[0]["output"] == "0,0,0 x"


def test_a_run_without_the_text_reader_loads_none_of_the_slow_libraries(vlm):
    """They take a fifth of a long run's memory at its start."""
    write_pictures("in", 1)
    write_records("in.jsonl", [{"query": "Is it number 1234?", "image": "in/00.png"}])
    python, *arguments = command("batch", "--input-file", "in.jsonl", "-o", "out.jsonl")
    done = subprocess.run([python, "-X", "importtime", *arguments], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "sqlite3" in imported and not imported & {"cv2", "rapidfuzz", "rich.progress", "openpyxl", "babel"}
