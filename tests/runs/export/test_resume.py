import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.runs.commands import MODEL, command, has_rows, read_rows, write_pictures, write_records

BATCH = ("batch", "--input-file", "in.jsonl", "-o", "out.jsonl")


def write_questions(count):
    write_records("in.jsonl", [{"query": f"q{number}"} for number in range(count)])
    return [{"query": f"q{number}", "output": f"q{number}"} for number in range(count)]


@settings(derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck))
@given(queries=st.lists(st.text('a猫🐈"\\}{\n\u2028', max_size=4), min_size=1, max_size=6), data=st.data())
def test_a_run_resumes_from_rows_in_any_order_cut_at_any_byte(vlm, queries, data):
    write_records("in.jsonl", [{"query": f"x{query}"} for query in queries])
    vlm(*BATCH, "--overwrite")
    whole = Path("out.jsonl").read_bytes()
    shuffled = b"".join(data.draw(st.permutations(whole.splitlines(keepends=True))))
    cut = data.draw(st.integers(0, len(whole)))
    Path("out.jsonl").write_bytes(shuffled[:cut])
    assert vlm(*BATCH).asked == len(queries) - shuffled[: cut + 1].count(b"\n")
    assert Path("out.jsonl").read_bytes() == whole
    assert not list(Path().glob("out.old*"))


def test_zeros_left_by_a_power_cut_are_dropped(vlm):
    expected = write_questions(3)
    vlm(*BATCH)
    Path("out.jsonl").write_bytes(Path("out.jsonl").read_bytes()[:-9] + bytes(50))
    assert vlm(*BATCH).asked == 1
    assert read_rows("out.jsonl") == expected


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (9, -9)])
@pytest.mark.posix
def test_a_second_run_is_refused_until_the_first_is_stopped(vlm, start, stop, status):
    expected = write_questions(8)
    first = start(command(*BATCH), has_rows("out.jsonl", 7), env=os.environ | {"HANG_AT": "q2"})
    assert "Another run is writing" in vlm(*BATCH, "--overwrite", status=2).stderr
    first.send_signal(stop)
    assert first.wait(60) == status
    assert vlm(*BATCH).asked == 1
    assert read_rows("out.jsonl") == expected


def test_a_killed_overwrite_goes_on_where_it_was(vlm, start):
    write_pictures("in", 4)
    vlm("caption", "in", "--sidecar", "--prompt", "old")
    again, sidecars = ("caption", "in", "--sidecar", "--prompt", "new", "--overwrite"), sorted(Path("in").glob("*.txt"))

    def count_new():
        return sum(path.read_text().endswith("new") for path in sidecars)

    killed = start(command(*again), lambda: count_new() == 3, env=os.environ | {"HANG_AT": "1,0,0"})
    killed.kill()
    killed.wait()
    assert vlm(*again).asked == 1
    assert count_new() == 4


def test_a_full_disk_stops_the_run_and_loses_nothing(vlm):
    resource = pytest.importorskip("resource", reason="Windows cannot limit a file's size")

    def fill_at_100_kb():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    queries = [f"{number:0>300}" for number in range(45)]
    write_records("in.jsonl", [{"query": query} for query in queries])
    full = subprocess.run(command(*BATCH), preexec_fn=fill_at_100_kb, capture_output=True, text=True, check=False)
    assert full.returncode == 1 and "Free some space" in full.stderr
    saved = len(read_rows("out.jsonl"))
    assert saved and vlm(*BATCH).asked == len(queries) - saved
    assert [row["output"] for row in read_rows("out.jsonl")] == queries


@pytest.mark.parametrize("change", ["--model", "--system", "--detail"])
def test_a_changed_model_or_option_is_named_and_not_mixed_in(vlm, change):
    expected = write_questions(2)
    vlm(*BATCH)
    flags = {"--model": [], "--system": ["--system", "Be brief."], "--detail": ["--detail", "low"]}[change]
    if change == "--model":
        Path(MODEL).write_bytes(b"WEIGHTS")
    assert f"was written with {change}" in vlm(*BATCH, *flags, status=2).stderr
    assert read_rows("out.jsonl") == expected
    assert vlm(*BATCH, *flags, "--overwrite").asked == 2


def test_a_changed_prompt_is_refused_but_other_threads_are_not(vlm):
    write_pictures("in", 1)
    vlm("caption", "in", "-o", "out.csv", "--prompt", "one")
    refused = vlm("caption", "in", "-o", "out.csv", "--prompt", "two", status=2)
    assert '--prompt "one", and it is now "two"' in refused.stderr
    assert not vlm("caption", "in", "-o", "out.csv", "--prompt", "one", "--threads", 3, "--batch-size", 2).asked


def test_a_changed_picture_is_captioned_again_and_its_old_row_set_aside(vlm):
    write_pictures("in", 3)
    vlm("caption", "in", "-o", "out.jsonl")
    shutil.copy("in/02.png", "in/00.png")
    os.utime("in/00.png", (1, 1))
    assert vlm("caption", "in", "-o", "out.jsonl").asked == 1
    assert [row["caption"][0] for row in read_rows("out.jsonl")] == ["2", "1", "2"]
    assert [row["caption"][0] for row in read_rows("out.old1.jsonl")] == ["0"]


def test_an_edited_table_is_set_aside(vlm):
    write_pictures("in", 1)
    vlm("caption", "in", "-o", "out.csv")
    written = Path("out.csv").read_bytes()
    Path("out.csv").write_bytes(b"edited")
    assert not vlm("caption", "in", "-o", "out.csv").asked
    assert (Path("out.csv").read_bytes(), Path("out.old1.csv").read_bytes()) == (written, b"edited")


@pytest.mark.posix
def test_files_that_are_not_this_runs_are_left_alone(vlm):
    expected = write_questions(2)
    vlm(*BATCH)
    write_records("other.jsonl", [{"query": "other"}])
    Path("link.jsonl").symlink_to("other.jsonl")
    other = ("batch", "--input-file", "other.jsonl", "-o")
    assert "not in this input" in vlm(*other, "out.jsonl", status=2).stderr
    assert "no record of a run" in vlm(*other, "in.jsonl", status=2).stderr
    assert "is an input" in vlm(*other, "link.jsonl", "--overwrite", status=2).stderr
    assert read_rows("out.jsonl") == expected and read_rows("other.jsonl") == [{"query": "other"}]


@pytest.mark.full
def test_a_real_run_killed_at_several_points_ends_with_each_item_once(vlm_home, run_vlm, start, samples, tmp_path):
    pictures, output = [tmp_path / f"{number}.png" for number in range(8)], tmp_path / "out.jsonl"
    for number, picture in enumerate(pictures):
        shutil.copy(samples / ("chelsea.png", "coffee.png")[number % 2], picture)
    arguments = ["caption", tmp_path, "-o", output, "--sidecar", "--model", "smolvlm-256m", "--detail", "low"]
    arguments += ["--max-new-tokens", 24, "--batch-size", 1]
    kept, statuses = [], []
    for stop, rows in [(signal.SIGKILL, 0), (signal.SIGKILL, 1), (signal.SIGINT, 3), (signal.SIGKILL, 5)]:
        process = start([sys.executable, "-m", "vlm_pipeline.ui.cli", *arguments], has_rows(output, rows))
        process.send_signal(stop)
        statuses.append(process.wait(120))  # A late signal may find the run finished.
        assert all(row in read_rows(output) for row in kept)
        kept = read_rows(output)
    assert any(statuses)
    done = run_vlm(*arguments)
    assert done.returncode == 0 and f"Resuming: {len(kept)} of 8" in done.stderr
    rows = read_rows(output)
    assert [row["path"] for row in rows] == list(map(str, pictures))
    assert [row["caption"] for row in rows] == [picture.with_suffix(".txt").read_text() for picture in pictures]
    assert ["cat" in row["caption"].lower() for row in rows] == [True, False] * 4
