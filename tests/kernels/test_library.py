"""Generating, keeping and loading the machine code, and doing without it."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.kernels.processor import USABLE_KERNELS
from tests.tiny_gguf import relative_error, stepwise_logits, tiny_gguf
from vlm_pipeline.decoders.gguf.graph import compiler
from vlm_pipeline.errors import InputError, VlmError
from vlm_pipeline.kernels import library
from vlm_pipeline.kernels.jit import operators
from vlm_pipeline.kernels.jit.instruction_sets import AVX2, AVX512

VPDPWSSD = re.compile(rb"\x62..[\x40-\x5f]\x52", re.DOTALL)  # EVEX prefix for 512 bits, and its opcode
USE_AND_EXIT = """
import sys
from pathlib import Path
from tests.tiny_gguf import open_engine, stepwise_logits
engine = open_engine(Path(sys.argv[1]), threads=2)
engine.runner.session.cycle = engine  # so that it outlives the modules
stepwise_logits(engine, range(50), 45)
print("llvmlite" in sys.modules)
"""
INTERRUPT_LOADING = """
import os, signal, sys, time
from pathlib import Path
from tests.tiny_gguf import open_engine
from vlm_pipeline.kernels.jit import operators

pending, callback = [], operators._callback
def interrupting(function, count):
    def call(*arguments):
        if pending:
            os.kill(os.getpid(), pending.pop())
            time.sleep(0.1)
        return function(*arguments)
    return callback(call, count)
operators._callback = interrupting

open_engine(Path(sys.argv[1])).close()
os.closerange(3, 256)  # as a daemon does
pending.append(signal.SIGINT)
try:
    open_engine(Path(sys.argv[1]))
except KeyboardInterrupt:
    print(open_engine(Path(sys.argv[1])).config.layers)
"""


@pytest.fixture
def path(tmp_path, own_home):
    return tiny_gguf(tmp_path / "model.gguf", kind=Type.Q8_0)


@pytest.fixture
def afresh(monkeypatch):
    monkeypatch.setattr(library, "_load", library._load.__wrapped__)


def test_in_a_process_of_its_own(path, request):
    """A first use leaves LLVM out and exits cleanly, and a later one survives Ctrl-C while it loads."""
    for program, printed in {USE_AND_EXIT: "False\n", INTERRUPT_LOADING: "2\n"}.items():
        command = [sys.executable, "-c", program, str(path)]
        done = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True, timeout=300)
        assert (done.returncode, done.stdout, done.stderr) == (0, printed, "")


def test_a_store_that_cannot_be_written_does_without_the_cache(own_home, monkeypatch):
    own_home.touch()
    monkeypatch.setattr(library, "_generate", lambda _: b"machine code")
    assert library._machine_code(AVX2) == b"machine code"


def test_each_kind_of_kernels_keeps_its_own_graph(path, load, monkeypatch):
    graph = load(path).runner.cpu.graph
    compiled_at = graph.stat().st_mtime_ns
    monkeypatch.setenv("VLM_KERNELS", "portable")
    assert load(path).runner.cpu.graph != graph and graph.stat().st_mtime_ns == compiled_at


@pytest.mark.parametrize("damage", [lambda code: code[:-1], lambda code: bytes(len(code))])
def test_code_is_generated_once_and_again_if_damaged(own_home, monkeypatch, damage):
    made = []
    monkeypatch.setattr(library, "_generate", lambda _: made.append(True) or b"machine code")
    assert library._machine_code(AVX2) == library._machine_code(AVX2) and len(made) == 1
    (stored,) = own_home.glob(f"**/{library.CODE}")
    stored.write_bytes(damage(stored.read_bytes()))
    assert library._machine_code(AVX2) == b"machine code" and len(made) == 2


def test_weights_are_packed_again_for_other_kernels(path, load, monkeypatch):
    def compiled_at():
        return load(path).runner.cpu.graph.stat().st_mtime_ns

    first = compiled_at()
    assert compiled_at() == first
    monkeypatch.setattr(compiler, "source_digest", lambda: "another")
    assert compiled_at() != first


def test_a_broken_llvmlite_is_named_with_a_way_around_it(own_home, tmp_path, monkeypatch, afresh):
    (tmp_path / "llvmlite.py").write_text("raise OSError('no shared object')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(VlmError, match=r"no shared object.*VLM_KERNELS=portable"):
        library.own_kernels()


def refuse(_):
    raise PermissionError("mprotect: Permission denied")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ((library.platform, "machine", lambda: "aarch64"), "for Linux on x86-64"),
        ((library, "_lacking", lambda _: ["AVX9"]), "lacks AVX9"),
        ((operators, "load_code", refuse), "does not load generated code"),
    ],
)
def test_other_machines_use_the_portable_kernels(path, load, monkeypatch, change, reason):
    own = stepwise_logits(load(path), range(20), 17)
    monkeypatch.setattr(library, "_load", library._load.__wrapped__)
    monkeypatch.setattr(library, "_machine_code", lambda _: b"unused")
    monkeypatch.setattr(*change)
    assert reason in library.own_kernels().description
    portable = stepwise_logits(load(path), range(20), 17)
    assert not np.array_equal(own, portable) and relative_error(own, portable) < 0.05
    monkeypatch.setenv("VLM_KERNELS", "avx2")
    with pytest.raises(InputError, match=f"VLM_KERNELS is avx2.*{reason}.*Unset"):
        library.own_kernels()


@pytest.mark.parametrize(
    ("setting", "lacking", "name"),
    [
        ("auto", [], "avx512"),
        ("avx512", [], "avx512"),
        ("avx2", [], "avx2"),
        ("auto", ["AVX512VNNI"], "avxvnni"),
        ("auto", ["AVX512VNNI", "AVXVNNI"], "avx2"),
    ],
)
def test_the_code_that_is_loaded_is_the_one_that_is_named(monkeypatch, afresh, setting, lacking, name):
    """Nothing runs it, so this holds on any processor."""
    monkeypatch.setenv("VLM_KERNELS", setting)
    monkeypatch.setattr(library, "_lacking", lambda instructions: set(lacking) & set(instructions.cpu_features))
    monkeypatch.setattr(library, "operator_library", lambda code, *_: code)
    kernels = library.own_kernels()
    assert (kernels.description, len(VPDPWSSD.findall(kernels.library)) > 100) == (name, name == "avx512")


def test_each_instruction_set_has_code_of_its_own_in_a_shared_store(own_home, monkeypatch):
    monkeypatch.setattr(library, "_generate", lambda instructions: instructions.name.encode())
    assert [library._machine_code(each) for each in (AVX512, AVX2)] == [b"avx512", b"avx2"]


@pytest.mark.parametrize("feature", ["AVX512VNNI", "AVX512BW"])
def test_a_processor_with_only_a_part_of_avx512_uses_the_next_best(monkeypatch, afresh, feature):
    monkeypatch.setitem(np._core._multiarray_umath.__cpu_features__, feature, False)
    assert library.own_kernels().description == next(name for name in USABLE_KERNELS if name != "avx512")
    monkeypatch.setenv("VLM_KERNELS", "avx512")
    with pytest.raises(InputError, match=r"is avx512, but this processor lacks AVX512\w+\. Unset it"):
        library.own_kernels()


def test_the_setting(tmp_path, run_vlm, monkeypatch):
    path = tiny_gguf(tmp_path / "model.gguf")
    shown = run_vlm("inspect", path, "--json", env={"VLM_KERNELS": "portable", "VLM_HOME": tmp_path})
    assert json.loads(shown.stdout)["kernels"] == "portable, as VLM_KERNELS asks for them"
    assert library.own_kernels().description == USABLE_KERNELS[0]
    monkeypatch.setenv("VLM_KERNELS", "avx2")
    assert library.own_kernels().description == "avx2"
    monkeypatch.setenv("VLM_KERNELS", "fast")
    with pytest.raises(InputError, match="auto, avx2, avxvnni, avx512 or portable"):
        library.own_kernels()


def test_only_the_newest_machine_code_is_kept(own_home, afresh, monkeypatch):
    for age in range(6):
        (folder := own_home / "cache" / f"kernels-avx2-{age}").mkdir(parents=True)
        os.utime(folder, (age, age))
    monkeypatch.setattr(library, "_generate", lambda _: b"code")
    library._machine_code(library.AVX2)
    kept = {path.name.rpartition("-")[2] for path in own_home.glob("cache/kernels-*")}
    assert kept == {"3", "4", "5", library.source_digest()}
