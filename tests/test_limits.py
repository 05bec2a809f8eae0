"""Each limit at its real value, passed by a real command whose memory and processor time are capped."""

import json
import subprocess
import sys
from contextlib import ExitStack

import pypdfium2
import pytest

from tests.images.pictures import png
from tests.ui.server.serving import RED, error_of, image, picture, question, vlm_serve, wait_until

resource = pytest.importorskip("resource", reason="Windows cannot cap a process")
MODEL = ("--model", "smolvlm-256m", "--threads", "1", "--batch-size", "1", "--max-context-len", "2048")
CAPS = {resource.RLIMIT_DATA: 1200 << 20, resource.RLIMIT_CPU: 30}  # the loaded model takes half of that memory
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}  # each thread reserves buffers that count against the cap

pytestmark = pytest.mark.full


def cap(process):
    for kind, value in CAPS.items():
        resource.prlimit(process.pid, kind, (value, value))


@pytest.fixture
def capped(vlm_home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in ONE_THREAD.items():
        monkeypatch.setenv(name, value)

    def run(*arguments):
        command = [sys.executable, "-m", "vlm_pipeline.ui.cli", *arguments, *MODEL]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            cap(process)
            output, errors = process.communicate()
        return process.returncode, output, errors

    return run


def pixels(path):
    path.write_bytes(png(100_000, 100_000, 8, 2, []))
    return ["--image", path]


def file_size(path):
    with path.open("wb") as file:
        file.truncate(4 << 30)
    return ["--image", path]


def pages(path):
    document = pypdfium2.PdfDocument.new()
    for _ in range(10_001):
        document.new_page(100, 100).close()
    document.save(path)
    return ["--image", path]


def frames(path):
    path.write_bytes(picture(RED, format="GIF"))
    return ["--video", path, "--frames", "1000000000"]


def prompt_tokens(path):
    path.write_text("word " * 100_000)
    return ["--prompt-file", path]


def prompt_file(path):
    return ["--prompt-file", file_size(path)[1]]


def schema_depth(path):
    path.write_text('{"items":' * 100_000 + "{}" + "}" * 100_000)
    return ["--schema", path, "Hello"]


@pytest.mark.parametrize(
    ("write", "named"),
    [
        (pixels, "250 megapixels"),
        (file_size, "1024 MB"),
        (pages, "10000 pages"),
        (frames, "256"),
        (prompt_tokens, "context holds 2048"),
        (prompt_file, "8 MiB"),
        (schema_depth, "64"),
    ],
)
def test_a_question_past_a_limit_is_refused(capped, tmp_path, write, named):
    status, output, errors = capped("ask", *write(tmp_path / "input"))
    assert (status, output, errors.count("\n")) == (2, "", 1), errors
    assert named in errors


def test_a_jsonl_line_larger_than_the_memory_spoils_only_its_own_row(capped, tmp_path):
    with (tmp_path / "in.jsonl").open("wb") as file:
        file.write(b'{"query": "' + b"x" * 100_000)
        file.seek(CAPS[resource.RLIMIT_DATA])
        file.write(b'"}\n{"query": "Hi"}\n')
    status, output, errors = capped("batch", "--input-file", "in.jsonl", "--max-new-tokens", "2")
    long, short = map(json.loads, output.splitlines())
    assert status == 1, errors
    assert "Line 1 is over" in long["error"]
    assert short["output"]


def test_the_server_refuses_past_its_limits_and_carries_on(vlm_home):
    with vlm_serve(*MODEL, **ONE_THREAD) as server:
        cap(server.process)
        assert "128" in error_of(server.chat(*[image(picture(RED))] * 129, "Hi"))
        with server.begin({}, length=4 << 30) as connection:
            assert b" 413 " in connection.recv(100)
        slow = question(*[image(picture((shade, 0, 0)), detail="low") for shade in range(24)], "Hi")
        with ExitStack() as waiting:
            for _ in range(1 + 64):
                waiting.enter_context(server.begin(slow))
            wait_until(lambda: server.metric("vlm_requests_queued") == 64)
            assert "full" in error_of(server.chat("One too many"), 429)
        wait_until(lambda: server.metric("vlm_requests_queued") == 0)
        assert server.chat("Hi", max_tokens=1).status_code == 200
