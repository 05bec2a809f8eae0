import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.runs.commands import MODEL, ROOT, parse_rows
from tests.scripted import echo, scripted_pipeline
from vlm_pipeline.pipeline import Pipeline
from vlm_pipeline.ui.cli.app import main


@pytest.fixture
def vlm(tmp_path, monkeypatch, capsysbinary):
    """Runs a command in this process and in an empty folder. `asked` counts the requests that reached the model."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VLM_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("VLM_DEBUG", raising=False)
    Path(MODEL).write_bytes(b"weights")

    def vlm(*arguments, status=0, script=echo):
        pipeline = scripted_pipeline(script)
        monkeypatch.setattr(Pipeline, "load", lambda *_: pipeline)
        monkeypatch.setattr(sys, "argv", ["vlm", *map(str, arguments), "--model", MODEL])
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsysbinary.readouterr()
        assert ended.value.code == status, err.decode()
        stderr = err.decode().replace(os.sep, "/")
        return SimpleNamespace(rows=parse_rows(out), stderr=stderr, asked=len(pipeline.decoder.requests))

    return vlm


@pytest.fixture
def start():
    """Starts a command, and returns its process once `is_far_enough()`."""
    processes = []

    def start(arguments, is_far_enough, **keywords):
        processes.append(process := subprocess.Popen(list(map(str, arguments)), stderr=subprocess.PIPE, **keywords))
        deadline = time.monotonic() + 600
        while not is_far_enough():
            assert process.poll() is None, process.stderr.read().decode()
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return process

    yield start
    for process in processes:
        process.kill()
        process.wait()
        process.stderr.close()
