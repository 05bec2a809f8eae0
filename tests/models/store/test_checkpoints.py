"""The model store never holds a half-written model that loads."""

import json
import os
import random
import shutil
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import vlm_pipeline as vp
from tests.models.families.tiny import tiny_checkpoint
from tests.tiny_checkpoint import write_checkpoint
from vlm_pipeline import ModelError
from vlm_pipeline.models.resolver import resolve
from vlm_pipeline.models.store import checkpoints
from vlm_pipeline.models.store.manifest import MANIFEST, Manifest
from vlm_pipeline.runtime.progress import silent
from vlm_pipeline.storage import cache
from vlm_pipeline.ui.cli.app import build_app

FIXTURE = Path(__file__).parents[2] / "compatibility" / "released" / "model-v1"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("VLM_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def checkpoint(tmp_path):
    return str(write_checkpoint(tmp_path / "tiny"))


def fetch_in_child(checkpoint, report="print(stage, done)", before=""):
    script = f"""
import os, sys, time
if os.name == "posix": import resource
from vlm_pipeline.models.convert import conversion
from vlm_pipeline.models.resolver import resolve
from vlm_pipeline.models.store import checkpoints
def report(stage, done):
    {report}
{before}
checkpoints.fetch(resolve(sys.argv[1]), None, report)
"""
    return subprocess.Popen([sys.executable, "-c", script, checkpoint], stdout=-1, stderr=-1, text=True)


def test_pull_list_and_rm(run_vlm, warm_home, checkpoint):
    assert "Converting" in run_vlm("pull", checkpoint, "--quant", "f16").stderr
    assert run_vlm("list").stdout.split()[:2] == [checkpoint, "f16"]
    shutil.rmtree(checkpoint)
    assert run_vlm("generate", "--model", checkpoint, "ab", "--max-new-tokens", 2).returncode == 0
    assert run_vlm("rm", checkpoint).returncode == 0
    assert run_vlm("list").stdout == ""
    assert run_vlm("rm", "smolvlm-256m").returncode == 2


def test_two_processes_convert_once(checkpoint):
    children = [fetch_in_child(checkpoint, "print(stage); time.sleep(0.05)") for _ in range(2)]
    outputs = [child.communicate()[0] for child in children]
    assert [child.returncode for child in children] == [0, 0]
    assert sorted(map(bool, outputs)) == [False, True]


@pytest.mark.parametrize(
    ("fault", "evidence"),
    [
        ({"report": "done > 0.5 and os.kill(os.getpid(), 9)"}, ""),
        ({"before": "resource.setrlimit(resource.RLIMIT_FSIZE, (20000, 20000))"}, "Free some disk space"),
    ],
    ids=["killed", "disk full"],
)
@pytest.mark.posix
def test_an_interrupted_conversion_leaves_no_model(checkpoint, fault, evidence):
    child = fetch_in_child(checkpoint, **fault)
    assert evidence in child.communicate()[1]
    assert child.returncode != 0
    assert checkpoints.stored() == []
    folder = checkpoints.fetch(resolve(checkpoint), None, silent)
    assert Manifest.read(folder).source == checkpoint
    assert [path for path in folder.parent.iterdir() if path.is_dir()] == [folder]


def test_a_changed_folder_is_converted_again(checkpoint):
    before = (checkpoints.fetch(resolve(checkpoint), None, silent) / "decoder.gguf").read_bytes()
    write_checkpoint(Path(checkpoint), seed=1)
    assert (checkpoints.fetch(resolve(checkpoint), None, silent) / "decoder.gguf").read_bytes() != before


def flip_a_byte(path):
    """Its size and time stay."""
    status, data = path.stat(), bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0xFF
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("damage", [flip_a_byte, Path.unlink, lambda path: path.write_bytes(b"{")])
@pytest.mark.parametrize("name", ["decoder.gguf", "manifest.json"])
def test_a_damaged_model_is_rebuilt(checkpoint, name, damage, caplog):
    file = checkpoints.fetch(resolve(checkpoint), None, silent) / name
    whole = file.read_bytes()
    damage(file)
    checkpoints.fetch(resolve(checkpoint), None, silent)
    assert file.read_bytes() == whole and name in caplog.text


def test_damage_that_cannot_be_mended_is_an_error(checkpoint):
    flip_a_byte(checkpoints.fetch(resolve(checkpoint), None, silent) / "decoder.gguf")
    shutil.rmtree(checkpoint)
    with pytest.raises(ModelError, match=r"decoder.gguf is damaged, and cannot be rebuilt"):
        checkpoints.fetch(resolve(checkpoint), None, silent)


def test_pull_mends_damage_from_before_there_were_checksums(checkpoint):
    folder = checkpoints.fetch(resolve(checkpoint), None, silent)
    whole = (folder / "decoder.gguf").read_bytes()
    (folder / "checksums.json").unlink()
    flip_a_byte(folder / "decoder.gguf")
    checkpoints.fetch(resolve(checkpoint), None, silent, mend=True)
    assert (folder / "decoder.gguf").read_bytes() == whole


def test_a_command_reads_each_stored_file_once_for_its_checksum(tmp_path, samples, monkeypatch):
    def caption(output):
        arguments = [samples / "text.png", "-m", folder, "--choices=a,b", "--detail=low", "-o", tmp_path / output]
        build_app()(["caption", *map(str, arguments)], standalone_mode=False)

    folder, reads, hash_segment = tiny_checkpoint(tmp_path / "seeing"), Counter(), cache._hash_segment
    caption("first.jsonl")
    monkeypatch.setattr(cache, "_verified", set())  # as in a new process
    monkeypatch.setattr(cache, "_hash_segment", lambda *where: reads.update([where]) or hash_segment(*where))
    caption("second.jsonl")
    assert {"decoder.gguf", "mmproj.gguf", "encoder.data"} <= {path.name for path, _ in reads}
    assert set(reads.values()) == {1}


@pytest.mark.parametrize("name", ["encoder.data", "encoder.onnx", "decoder.data", "mmproj.gguf"])
def test_damage_in_any_file_of_a_vision_model_changes_no_answer(home, tmp_path, samples, name, caplog):
    folder = tiny_checkpoint(tmp_path / "seeing")

    def ask():
        with vp.load(folder) as model:
            return model.ask("?", [samples / "text.png"], detail="low", max_new_tokens=4, logprobs=0).logprobs

    before = ask()
    flip_a_byte(next(home.rglob(name)))
    assert ask() == before and f"{name} is damaged" in caplog.text


def test_a_model_that_answers_nonsense_is_called_broken_at_each_use(run_vlm, warm_home, tmp_path):
    folder = tiny_checkpoint(tmp_path / "random")
    pulled, asked = run_vlm("pull", folder), run_vlm("ask", "--model", folder, "Hi", "--max-new-tokens", 1)
    assert "looks broken" in pulled.stderr and "Ready" not in pulled.stderr
    assert "looks broken" in asked.stderr and "Checking" not in asked.stderr


def test_every_alias_is_listed_and_resolves(run_vlm):
    aliases = [line.split()[0] for line in run_vlm("list", "--available").stdout.splitlines()[1:]]
    assert {"smolvlm-500m", "qwen3-vl-2b", "qwen3.5-0.8b", "qwen2.5-vl-3b", "internvl3-1b"} <= set(aliases)
    assert len({resolve(alias).name for alias in aliases if resolve(alias).kind == "hub_checkpoint"}) == len(aliases)


def test_a_converted_copy_outlives_its_checkpoints_weights(checkpoint):
    folder = checkpoints.fetch(resolve(checkpoint), None, silent)
    Path(checkpoint, "model.safetensors").unlink()
    assert checkpoints.fetch(resolve(checkpoint), None, silent) == folder


def test_a_removed_folder_does_not_hide_the_hub_id_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("owner").mkdir()
    checkpoints.fetch(resolve(str(write_checkpoint(Path("owner/name")))), None, silent)
    checkpoints.remove("owner/name", None)
    shutil.rmtree("owner")
    assert not resolve("owner/name").is_local


def test_no_network_on_first_use(run_vlm, tmp_path):
    with socket.socket() as closed:  # bound and not listening, so connections are refused
        closed.bind(("127.0.0.1", 0))
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HOME": tmp_path / "hub"}
        result = run_vlm("ask", "--model", "smolvlm-256m", "Hi", env=env)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "network" in result.stderr


@pytest.fixture
def version_1(home, checkpoint):
    """A store as format version 1 wrote it. The weights are made here, so that none are committed."""
    decoder = checkpoints.fetch(resolve(checkpoint), None, silent) / "decoder.gguf"
    shutil.copytree(FIXTURE, home, dirs_exist_ok=True)
    folder = home / "models" / "example--tiny" / "q8_0"
    size = json.loads((folder / MANIFEST).read_bytes())["files"]["decoder.gguf"]
    (folder / "decoder.gguf").write_bytes(decoder.read_bytes().ljust(size, b"\0"))
    return folder


def test_a_version_1_store_opens(run_vlm, version_1, warm_home):
    result = run_vlm("generate", "--model", "example/tiny", "ab", "--max-new-tokens", 2, env={"HF_HUB_OFFLINE": 1})
    assert result.returncode == 0, result.stderr


def test_a_newer_format_is_refused_by_name_and_left_alone(version_1):
    (version_1 / MANIFEST).write_text('{"format_version": 99}')
    with pytest.raises(ModelError, match=r"version 99.*Upgrade"):
        checkpoints.fetch(resolve("example/tiny"), None, silent, mend=True)


def test_mutated_manifests_open_or_are_refused(version_1):
    record, rng, refused = json.loads((version_1 / MANIFEST).read_bytes()), random.Random(0), 0
    junk = [None, -1, 1.5, "", "x", [], [1], {}, {"\0": 1}, {"decoder.gguf": None}, True]
    for _ in range(300):
        text = json.dumps(record | {rng.choice(list(record)): rng.choice(junk)})
        (version_1 / MANIFEST).write_text(text[: rng.choice([len(text), rng.randrange(len(text))])])
        try:
            assert Manifest.read(version_1).files == record["files"]
        except ModelError:
            refused += 1
    assert 150 < refused < 300
