"""`owner/repo:TAG`, against a stand-in for the hub on the loopback interface."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest

from tests.models.families.tiny import copy_gguf
from vlm_pipeline.errors import ModelError
from vlm_pipeline.gguf_format.reader import GgufFile
from vlm_pipeline.models.store.hub_gguf import choose_decoder, choose_mmproj

REPO, COMMIT = "owner/Tiny-GGUF", "a" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = unquote(urlparse(self.path).path), self.server.files
        self.server.requests.append(path)
        if REPO not in path:
            self.send_error(404)
            return
        if "/resolve/" in path:
            body = files[path.split("/", 5)[5]]
        elif "/tree/" in path:
            entries = ({"path": name, "size": len(data), "oid": digest(data)} for name, data in files.items())
            body = json.dumps([{"type": "file", **entry} for entry in entries]).encode()
        else:
            body = json.dumps({"id": REPO, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}).encode()
        self.send_response(200)
        for name, value in {"Content-Length": len(body), "ETag": digest(body), "X-Repo-Commit": COMMIT}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(pair, tmp_path):
    first = copy_gguf(pair[0], tmp_path / "1.gguf", keep=lambda name: name.startswith("blk.0."))
    second = copy_gguf(pair[0], tmp_path / "2.gguf", keep=lambda name: not name.startswith("blk.0."))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        server.files = {
            "Tiny-Q8_0.gguf": pair[0].read_bytes(),
            "Q4_K_M/Tiny-Q4_K_M-00001-of-00002.gguf": first.read_bytes(),
            "Q4_K_M/Tiny-Q4_K_M-00002-of-00002.gguf": second.read_bytes(),
            "mmproj-Tiny-Q8_0.gguf": b"not wanted",
            "mmproj-Tiny-f16.gguf": pair[1].read_bytes(),
        }
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": tmp_path / "hf",
            "HF_HUB_CACHE": tmp_path / "hf" / "hub",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
            "VLM_HOME": tmp_path / "home",
            "VLM_KERNELS": "portable",  # or each test's new store would generate the machine code
        }
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def test_a_split_model_is_fetched_once_and_then_needs_no_hub(hub, run_vlm, pair, samples):
    def ask(model):
        settings = ("--precision", "fp32", "--threads", 1, "--max-new-tokens", 6, "--detail", "low", "--json")
        done = run_vlm("ask", "-m", model, "-i", samples / "chelsea.png", *settings, "What?", env=hub.env)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["text"]

    answer = ask(f"{REPO}:Q4_K_M")
    assert not [path for path in hub.requests if "Q8_0" in path]
    (joined,) = hub.env["VLM_HOME"].rglob("decoder.gguf")
    ours, whole = ({name: t.raw().tobytes() for name, t in GgufFile(p).tensors.items()} for p in (joined, pair[0]))
    assert ours == whole
    hub.requests.clear()
    shutil.rmtree(hub.env["HF_HOME"])
    assert ask(f"{REPO}:q4_k_m") == answer
    assert hub.requests == []


def test_pull_mends_a_damaged_copy(hub, run_vlm, pair):
    def pull():
        done = run_vlm("pull", f"{REPO}:Q8_0", "--precision", "fp32", env=hub.env)
        assert done.returncode == 0, done.stderr
        return Path(done.stdout.strip())

    (pull() / "mmproj.gguf").unlink()
    mmproj = pull() / "mmproj.gguf"
    assert mmproj.read_bytes() == pair[1].read_bytes()
    size = mmproj.stat().st_size
    mmproj.unlink()  # it may be a link to the download
    mmproj.write_bytes(bytes(size))
    assert (pull() / "mmproj.gguf").read_bytes() == pair[1].read_bytes()


def test_it_is_listed_and_removed_by_its_name(hub, run_vlm):
    name = f"{REPO}:Q8_0"
    assert run_vlm("pull", name, "--precision", "fp32", env=hub.env).returncode == 0
    assert run_vlm("list", env=hub.env).stdout.split()[0] == name
    assert run_vlm("rm", name, env=hub.env).returncode == 0
    assert run_vlm("list", env=hub.env).stdout == ""


def test_an_unknown_repository_is_bad_input(hub, run_vlm):
    done = run_vlm("pull", "owner/other:Q8_0", env=hub.env)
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


def test_a_gguf_repository_named_without_a_tag_lists_its_tags(hub, run_vlm):
    hub.files["config.json"] = b'{"model_type": "qwen3_vl"}'
    done = run_vlm("pull", REPO, env=hub.env)
    assert done.returncode == 2 and "Its tags are: Q4_K_M, Q8_0" in done.stderr
