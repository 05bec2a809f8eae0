"""`owner/repo:TAG`, against a stand-in for the hub on the loopback interface."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest

from tests.loopback_hub import serving_hub
from tests.models.families.tiny import copy_gguf
from tests.new_user import run_as_new_user
from vlm_pipeline.errors import ModelError
from vlm_pipeline.gguf_format.reader import GgufFile
from vlm_pipeline.models.store.hub_gguf import choose_decoder, choose_mmproj

REPO = "owner/Tiny-GGUF"


@pytest.fixture
def hub(pair, tmp_path):
    published = tmp_path / "published"
    parts = published / "Q4_K_M"
    parts.mkdir(parents=True)
    copy_gguf(pair[0], parts / "Tiny-Q4_K_M-00001-of-00002.gguf", keep=lambda name: name.startswith("blk.0."))
    copy_gguf(pair[0], parts / "Tiny-Q4_K_M-00002-of-00002.gguf", keep=lambda name: not name.startswith("blk.0."))
    shutil.copyfile(pair[0], published / "Tiny-Q8_0.gguf")
    shutil.copyfile(pair[1], published / "mmproj-Tiny-f16.gguf")
    (published / "mmproj-Tiny-Q8_0.gguf").write_bytes(b"not wanted")
    (published / "config.json").write_text('{"model_type": "qwen3_vl"}')
    with serving_hub() as hub:
        hub.publish(REPO, published)
        yield hub


@pytest.fixture
def vlm(hub, tmp_path):
    return partial(run_as_new_user, hub, tmp_path / "home")


def test_a_split_model_is_fetched_once_and_then_needs_no_hub(hub, vlm, pair, samples, tmp_path):
    def ask(model):
        settings = ("--precision", "fp32", "--threads", 1, "--max-new-tokens", 6, "--detail", "low", "--json")
        done = vlm("ask", "-m", model, "-i", samples / "chelsea.png", *settings, "What?")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["text"]

    answer = ask(f"{REPO}:Q4_K_M")
    assert hub.transfers == [
        "Q4_K_M/Tiny-Q4_K_M-00001-of-00002.gguf",
        "Q4_K_M/Tiny-Q4_K_M-00002-of-00002.gguf",
        "mmproj-Tiny-f16.gguf",
    ]
    (joined,) = (tmp_path / "home" / "vlm").rglob("decoder.gguf")
    ours, whole = ({name: t.raw().tobytes() for name, t in GgufFile(p).tensors.items()} for p in (joined, pair[0]))
    assert ours == whole
    hub.requests.clear()
    shutil.rmtree(tmp_path / "home" / ".cache" / "huggingface")
    assert ask(f"{REPO}:q4_k_m") == answer
    assert hub.requests == []


def test_pull_mends_a_damaged_copy(hub, vlm, pair):
    def pull():
        done = vlm("pull", f"{REPO}:Q8_0", "--precision", "fp32")
        assert done.returncode == 0, done.stderr
        return Path(done.stdout.strip())

    (pull() / "mmproj.gguf").unlink()
    mmproj = pull() / "mmproj.gguf"
    assert mmproj.read_bytes() == pair[1].read_bytes()
    size = mmproj.stat().st_size
    mmproj.unlink()  # it may be a link to the download
    mmproj.write_bytes(bytes(size))
    assert (pull() / "mmproj.gguf").read_bytes() == pair[1].read_bytes()


@pytest.mark.posix
def test_a_read_only_download_is_linked_and_left_as_it_is(hub, vlm, pair):
    done = vlm("pull", f"{REPO}:Q8_0", "--precision", "fp32")
    assert done.returncode == 0, done.stderr
    decoder = Path(done.stdout.strip(), "decoder.gguf")
    assert decoder.read_bytes() == pair[0].read_bytes()
    assert (decoder.stat().st_nlink, decoder.stat().st_mode & 0o222) == (2, 0)


def test_it_is_listed_and_removed_by_its_name(hub, vlm):
    name = f"{REPO}:Q8_0"
    assert vlm("pull", name, "--precision", "fp32").returncode == 0
    assert vlm("list").stdout.split()[0] == name
    assert vlm("rm", name).returncode == 0
    assert vlm("list").stdout == ""


def test_an_unknown_repository_is_bad_input(hub, vlm):
    done = vlm("pull", "owner/other:Q8_0")
    assert done.returncode == 2
    assert "no such model" in done.stderr


NAMES = ["README.md", "M-BF16.gguf", "M-F16.gguf", "M-Q4_K_M.gguf", "M-UD-Q4_K_M.gguf", "mmproj-F16.gguf"]


@pytest.mark.parametrize(("tag", "name"), [("f16", "M-F16"), ("UD-Q4_K_M", "M-UD-Q4_K_M"), ("M-Q4_K_M", "M-Q4_K_M")])
def test_a_tag_is_the_end_of_a_name(tag, name):
    assert choose_decoder(NAMES, REPO, tag) == [f"{name}.gguf"]


@pytest.mark.parametrize(
    ("names", "tag", "message"),
    [
        (NAMES, "Q4_K", "no file.*M-BF16, M-F16, M-Q4_K_M"),
        (NAMES, "Q4_K_M", "several files.*: M-Q4_K_M, M-UD-Q4_K_M"),
        (["model.safetensors"], "Q8_0", "leave out :Q8_0"),
    ],
)
def test_a_tag_that_names_no_single_file_lists_the_choices(names, tag, message):
    with pytest.raises(ModelError, match=message):
        choose_decoder(names, REPO, tag)


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["mmproj-BF16.gguf", "mmproj-F32.gguf", "mmproj-F16.gguf"], 2),
        (["M-2B.mmproj-Q8_0.gguf", "M-2B.mmproj-bf16.gguf"], 1),
        (["mmproj-model-Q8_0.gguf"], 0),
        (["mmproj-M-1B-f16.gguf", "mmproj-M-2B-Q8_0.gguf"], 1),
    ],
)
def test_the_mmproj_is_the_decoders_own_in_16_bits_if_possible(names, chosen):
    assert choose_mmproj(names, REPO, "M-2B-Q4_K_M.gguf") == names[chosen]


def test_no_mmproj_is_a_text_model_and_doubt_is_an_error():
    assert choose_mmproj(["M-Q8_0.gguf"], REPO, "M-Q8_0.gguf") is None
    with pytest.raises(ModelError, match=r"mmproj-A-f16\.gguf, mmproj-B-f16\.gguf"):
        choose_mmproj(["mmproj-A-f16.gguf", "mmproj-B-f16.gguf"], REPO, "M-Q8_0.gguf")


def test_a_gguf_repository_named_without_a_tag_lists_its_tags(hub, vlm):
    done = vlm("pull", REPO)
    assert done.returncode == 2 and "Its tags are: Q4_K_M, Q8_0" in done.stderr
