"""Both commands against the C stand-in for the RKLLM runtime."""

import shutil
from pathlib import Path

import pytest

from tests.decoders.rkllm.stand_in import StandIn
from tests.encoders.exported import install_rknnlite
from tests.runs.commands import read_rows, write_records

pytestmark = pytest.mark.full


@pytest.fixture
def board(tmp_path, monkeypatch, samples):
    stand_in = StandIn("1.3.1", tmp_path, monkeypatch)
    stand_in.set_width(32)
    install_rknnlite(tmp_path, monkeypatch)
    monkeypatch.setenv("VLM_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    for number, name in enumerate(("chelsea.png", "coffee.png", "astronaut.png")):
        shutil.copyfile(samples / name, f"in/{number:02}.png")
    return stand_in


def flags(board):
    files = ["--model", board.model, "--vision-encoder", board.file("v.rknn")]
    return [*files, "--family", "qwen3-vl", "--embedding-width", 8, "-o", "out.jsonl"]


def test_caption_loads_once_and_shows_each_picture_on_its_own(run_vlm, board):
    for _ in range(2):
        board.file("v.rknn").write_bytes(b"")  # the stand-in logs into it, which would make it another model
        done = run_vlm("caption", "in", *flags(board))
        assert done.returncode == 0, done.stderr
    assert [row["caption"] for row in read_rows("out.jsonl")] == ["A fine day."] * 3
    assert len(board.calls("init")) == 1
    assert [(call["cached"], call["tokens"]) for call in board.calls("run")] == [(0, 196)] * 3


def test_batch_goes_on_after_a_record_crashes_the_runtime(run_vlm, board):
    records = [{"query": "one", "image": "in/00.png"}, {"query": "@segfault"}, *({"query": "x"} for _ in range(4))]
    write_records("in.jsonl", records)
    done = run_vlm("batch", "--input-file", "in.jsonl", *flags(board))
    assert done.returncode == 1, done.stderr
    first, crashed, *others = read_rows("out.jsonl")
    assert "crashed" in crashed["error"]
    assert [row.get("output") for row in (first, *others)] == ["A fine day."] * 5
