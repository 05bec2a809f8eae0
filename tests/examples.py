"""Runs a manual's `sh` and `python` examples."""

import os
import re
import shlex
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from tests.ui.server.serving import wait_until

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
SERVER = re.compile(r"vlm (serve|ui)\b")
DEFAULT_ADDRESS = re.compile(r"127\.0\.0\.1:(8000|7860)")


def read(page):
    return page.read_text(encoding="utf-8")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def listens(server, port):
    assert server.poll() is None, "the server has ended"
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def run_examples(examples, tmp_path, samples):
    """In order, in one folder. Each is its language and its text. A server stays up for those that follow it."""
    (tmp_path / "samples").mkdir()
    for sample in samples.glob("*.*"):
        # An example that takes the whole folder would spend minutes on samples that nothing names.
        if sample.name in ("chart.png", "coffee.png") or any(sample.name in text for _, text in examples):
            (tmp_path / "samples" / sample.name).write_bytes(sample.read_bytes())
    path, port = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", free_port()
    place = {"cwd": tmp_path, "env": os.environ | {"PATH": path, "HF_HUB_DISABLE_TELEMETRY": "1"}}
    with ExitStack() as servers:
        for language, example in examples:
            if SERVER.match(example):
                server = servers.enter_context(subprocess.Popen([*shlex.split(example), f"--port={port}"], **place))
                servers.callback(server.terminate)
                wait_until(lambda server=server: listens(server, port))
                continue
            program = [sys.executable] if language == "python" else ["bash", "-e", "-o", "pipefail"]
            command = [*program, "-c", DEFAULT_ADDRESS.sub(f"127.0.0.1:{port}", example)]
            done = subprocess.run(command, capture_output=True, text=True, timeout=900, check=False, **place)
            assert done.returncode == 0, f"{example}\n{done.stderr}"
