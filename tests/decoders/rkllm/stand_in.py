"""Builds the C stand-in for librkllmrt.so, and reads what it was asked."""

import atexit
import json
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from vlm_pipeline.decoders.rkllm import Library

VERSIONS = ("1.2.3", "1.3.0", "1.3.1")
_ARRAYS = {"rows": np.float32, "video_rows": np.float32, "cross_mask": np.float32, "ids": np.int32}


@cache
def build(version):
    folder = Path(tempfile.mkdtemp(prefix="stand-in-"))
    atexit.register(shutil.rmtree, folder)
    library, source = folder / "librkllmrt.so", Path(__file__).with_suffix(".c")
    defines = [f"-DRELEASE={version.replace('.', '')}", f'-DVERSION="{version}"']
    subprocess.run(["cc", "-shared", "-fPIC", "-pthread", *defines, source, "-o", library], check=True)
    return library


class StandIn:
    def __init__(self, version, folder, monkeypatch):
        self.version = version
        self.path = build(version)
        self.library = Library.find(self.path)
        self.folder = folder
        self.model = self.file("model.rkllm")
        self._log = self.file("calls.jsonl")
        self._monkeypatch = monkeypatch
        monkeypatch.setenv("STAND_IN_LOG", str(self._log))
        monkeypatch.setenv("RKLLM_LIB", str(self.path))
        self.set_width(8)

    def file(self, name):
        (self.folder / name).touch()
        return self.folder / name

    def set_width(self, width):
        self._monkeypatch.setenv("STAND_IN_WIDTH", str(width))

    def calls(self, *names):
        lines = self._log.read_text().split("\n")[:-1]
        calls = [{key: _decode(key, value) for key, value in json.loads(line).items()} for line in lines]
        return [call for call in calls if not names or call["call"] in names]

    def last(self, name, *keys):
        """The named fields of the latest call of a function, or the whole call."""
        call = self.calls(name)[-1]
        return tuple(call.get(key) for key in keys) if keys else call


def _decode(key, value):
    if not isinstance(value, list):
        return value
    data = bytes.fromhex(value[0])
    return np.frombuffer(data, _ARRAYS[key]) if key in _ARRAYS else data.decode()
