"""What users stored with a release opens in every later one. The files in released/ are never written again."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from gguf import quants

import vlm_pipeline as vp
from tests.runs.commands import read_rows
from tests.runs.conftest import vlm  # noqa: F401
from vlm_pipeline.gguf_format.reader import GgufFile
from vlm_pipeline.models.store import reader as stored_reader
from vlm_pipeline.models.store.combinations import apply_saved
from vlm_pipeline.ocr.files import CHARACTERS, DETECTION, RECOGNITION
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.runtime.progress import silent

RELEASED = Path(__file__).parent / "released"
BATCH = ("batch", "--input-file", "in.jsonl", "-o", "out.jsonl")


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Only the GGUF files' headers are committed. Their weights are made here."""
    home = Path(shutil.copytree(RELEASED / "store-v1", tmp_path / "home"))
    monkeypatch.setenv("VLM_HOME", str(home))
    folder, random = home / "models" / "example--tiny" / "q8_0", np.random.default_rng(0)
    for name, size in json.loads((folder / "manifest.json").read_bytes())["files"].items():
        path = (folder / f"{name}.header").rename(folder / name)
        os.truncate(path, size)
        with path.open("r+b") as file:
            for tensor in GgufFile(path).tensors.values():
                file.seek(tensor.offset)
                file.write(quants.quantize(random.normal(0, 0.1, tensor.shape).astype("f4"), tensor.type).tobytes())
    return folder


def test_a_store_answers_without_the_network_and_keeps_its_weights(store, warm_home, run_vlm, samples):
    weights = {path: path.read_bytes() for path in store.glob("*.gguf")}
    asked = ("--model", "example/tiny", "--image", samples / "text.png", "--detail", "low", "--max-new-tokens", 2)
    for command in (("ask", *asked), ("pull", "example/tiny"), ("list",)):
        done = run_vlm(*command, env={"HF_HUB_OFFLINE": 1})
        assert done.returncode == 0, done.stderr
    assert done.stdout.split()[:2] == ["example/tiny", "q8_0"]
    assert len(weights) == 2 and all(path.read_bytes() == before for path, before in weights.items())


def test_saved_embeddings_go_into_a_decoder(store, warm_home, run_vlm):
    flags = ("--model", "example/tiny", "--embeddings", RELEASED / "embedded-v1.npy", "--mode", "hidden")
    assert np.shape(json.loads(run_vlm("generate", *flags).stdout)) == (3, 64)


@pytest.mark.posix
def test_a_saved_combination_opens(store):
    (folder := store.parents[2] / "combinations").mkdir()
    shutil.copy(RELEASED / "combination-v1.json", folder / "old.json")
    stored = json.loads((folder / "old.json").read_bytes())["options"]
    options = apply_saved(ModelOptions(model="old"))
    assert json.loads(json.dumps({name: options.as_keywords()[name] for name in stored}, default=str)) == stored
    with pytest.raises(vp.ModelError, match=r"qwen3-vl-2b\.rkllm|vision\.rknn"):
        vp.load("old")


def test_a_stored_text_reader_is_found_sound_without_the_network(own_home):
    """Its graphs are stand-ins, which hold their own names."""
    shutil.copytree(RELEASED / "reader-v1" / "home", own_home)
    folder = own_home / "models" / "pp-ocr" / "fp32"
    for name in ("detection", "recognition"):
        (folder / f"{name}.onnx").write_text(name)
    assert stored_reader.damage() is None and stored_reader.fetch(silent) == folder
    assert {DETECTION, RECOGNITION, CHARACTERS} <= {path.name for path in folder.iterdir()}
    (folder / "manifest.json").write_text('{"format_version": 99}')
    with pytest.raises(vp.ModelError, match="format version 99"):
        stored_reader.fetch(silent)


@pytest.fixture
def half_finished(vlm):  # noqa: F811
    shutil.copytree(RELEASED / "run-v1", ".", dirs_exist_ok=True)
    for picture in Path("in").iterdir():
        os.utime(picture, (1, 1))  # git keeps no times
    return vlm


@pytest.mark.posix
def test_half_finished_runs_resume(half_finished):
    assert half_finished(*BATCH).asked == 1
    assert [row["output"] for row in read_rows("out.jsonl")] == ["Grüße", "0,0,0 one", "1,0,0 2,0,0 two"]
    assert half_finished("caption", "in", "-o", "out.csv", "--prompt", "{name}").asked == 1
    assert [line.split('"')[1] for line in Path("out.csv").read_text().splitlines()[1:]] == [
        f"{number},0,0 0{number}" for number in range(3)
    ]
    assert not list(Path().glob("out.old*"))


@pytest.mark.parametrize("style", ["short", "tags"])
@pytest.mark.posix
def test_a_run_in_a_ready_made_style_resumes_whatever_that_style_has_become(half_finished, style):
    (kept,) = read_rows(f"{style}.jsonl")
    half_finished("caption", "in", "-o", f"{style}.jsonl", *(["--style", style] if style != "short" else []))
    rows = read_rows(f"{style}.jsonl")
    assert rows[0] == kept and len(rows) == 3 and all(row["caption"] for row in rows)


def test_a_newer_run_state_is_refused_by_name(half_finished):
    state, before = Path(".out.jsonl.vlm/state.json"), Path("out.jsonl").read_bytes()
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 99, "new": 1}))
    assert "format version 99, and this vlm reads up to" in half_finished(*BATCH, status=2).stderr
    assert Path("out.jsonl").read_bytes() == before
