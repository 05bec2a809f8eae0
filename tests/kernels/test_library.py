"""Generating, keeping and loading the machine code, and doing without it."""

import json
import os
import re
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.kernels.processor import IS_ARM, USABLE_KERNELS
from tests.tiny_gguf import relative_error, stepwise_logits, tiny_gguf
from vlm_pipeline.decoders.gguf.graph import compiler
from vlm_pipeline.errors import InputError
from vlm_pipeline.kernels import library, processor
from vlm_pipeline.kernels.jit import operators
from vlm_pipeline.kernels.jit.instruction_sets import AVX2, AVX512, INSTRUCTION_SETS

TILERELEASE = bytes.fromhex("c4e27849c0")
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
def unchecked(monkeypatch):
    monkeypatch.setattr(library, "_check", lambda code: 0)


@pytest.fixture
def afresh(monkeypatch):
    monkeypatch.setattr(library, "_load", library._load.__wrapped__)
    monkeypatch.setattr(library, "_warn_once", cache(library._warn_once.__wrapped__))


on_x86 = pytest.mark.skipif(IS_ARM, reason="about x86's instruction sets")


@pytest.mark.skipif(sys.platform == "win32", reason="sends itself a signal")
def test_in_a_process_of_its_own(path, request):
    """A first use leaves LLVM out and exits cleanly, and a later one survives Ctrl-C while it loads."""
    for program, printed in {USE_AND_EXIT: "False\n", INTERRUPT_LOADING: "2\n"}.items():
        command = [sys.executable, "-c", program, str(path)]
        done = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True, timeout=300)
        assert (done.returncode, done.stdout, done.stderr) == (0, printed, "")


def test_a_store_that_cannot_be_written_does_without_the_cache(own_home, monkeypatch, unchecked):
    own_home.touch()
    monkeypatch.setattr(library, "_generate", lambda _: b"machine code")
    assert library._machine_code(AVX2) == b"machine code"


def test_each_kind_of_kernels_keeps_its_own_graph(path, load, monkeypatch):
    graph = load(path).runner.cpu.graph
    compiled_at = graph.stat().st_mtime_ns
    monkeypatch.setenv("VLM_KERNELS", "portable")
    assert load(path).runner.cpu.graph != graph and graph.stat().st_mtime_ns == compiled_at


@pytest.mark.parametrize("damage", [lambda code: code[:-1], lambda code: bytes(len(code))])
def test_code_is_generated_once_and_again_if_damaged(own_home, monkeypatch, unchecked, damage):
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


def test_a_broken_llvmlite_is_named_once_and_the_portable_kernels_answer(
    path, load, tmp_path, monkeypatch, afresh, caplog
):
    (tmp_path / "llvmlite.py").write_text("raise OSError('no shared object')")
    monkeypatch.syspath_prepend(tmp_path)
    assert np.isfinite(stepwise_logits(load(path), range(5), 4)).all()
    (note,) = caplog.messages
    assert re.search(r"portable kernels.*no shared object.*VLM_KERNELS=portable", note)


@pytest.mark.parametrize("fault", ["crashes", "is wrong"])
def test_code_that_fails_its_check_is_neither_used_nor_kept(tmp_path, monkeypatch, afresh, fault):
    code = bytearray(library._machine_code(INSTRUCTION_SETS[USABLE_KERNELS[0]]))
    if fault == "crashes":
        code[400:] = b"\xff" * (len(code) - 400)
    else:  # Q4_0's weights go to Q4_1's kernel
        code[8:12] = code[12:16]
    monkeypatch.setenv("VLM_HOME", str(tmp_path))
    monkeypatch.setattr(library, "_generate", lambda _: bytes(code))
    kernels = library.own_kernels()
    assert kernels.library is None and "failed their check" in kernels.description
    assert not list(tmp_path.rglob(library.CODE))


def test_operators_can_be_registered_as_on_windows_and_macos(path, load, monkeypatch, afresh):
    expected = stepwise_logits(load(path), range(5), 4)
    monkeypatch.setattr(operators, "_through_library", operators._through_c_interface)
    np.testing.assert_array_equal(stepwise_logits(load(path), range(5), 4), expected)


def refuse(_):
    raise PermissionError("mprotect: Permission denied")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ((library, "lacking", lambda _: ["AVX9"]), "lacks AVX9"),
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
    monkeypatch.setenv("VLM_KERNELS", USABLE_KERNELS[-1])
    with pytest.raises(InputError, match=f"VLM_KERNELS is {USABLE_KERNELS[-1]}.*{reason}.*Unset"):
        library.own_kernels()


def test_another_kind_of_processor_uses_them_too(monkeypatch):
    monkeypatch.setattr(processor.platform, "machine", lambda: "riscv64")
    assert library.own_kernels().description.startswith("portable, as vlm has none for riscv64")


@on_x86
@pytest.mark.parametrize(
    ("setting", "lacking", "name"),
    [
        ("auto", [], "amx"),
        ("auto", ["AMX"], "avx512"),
        ("avx512", [], "avx512"),
        ("avx2", [], "avx2"),
        ("auto", ["AVX512VNNI"], "avxvnni"),
        ("auto", ["AVX512VNNI", "AVXVNNI"], "avx2"),
    ],
)
def test_the_code_that_is_loaded_is_the_one_that_is_named(
    monkeypatch, afresh, tmp_path_factory, unchecked, setting, lacking, name
):
    """Nothing runs it, so this holds on any processor."""
    if not set(USABLE_KERNELS) >= {"amx", "avx512", "avxvnni"}:  # unchecked code must stay out of the shared store
        monkeypatch.setenv("VLM_HOME", str(tmp_path_factory.getbasetemp() / "unchecked"))
    monkeypatch.setenv("VLM_KERNELS", setting)
    monkeypatch.setattr(library, "lacking", lambda instructions: set(lacking) & set(instructions.cpu_features))
    monkeypatch.setattr(library, "operator_library", lambda code, *_: code)
    kernels = library.own_kernels()
    assert kernels.description == name
    assert (len(VPDPWSSD.findall(kernels.library)) > 100) == (name in ("avx512", "amx"))
    assert (TILERELEASE in kernels.library) == (name == "amx")


def test_each_instruction_set_has_code_of_its_own_in_a_shared_store(own_home, monkeypatch, unchecked):
    monkeypatch.setattr(library, "_generate", lambda instructions: instructions.name.encode())
    assert [library._machine_code(each) for each in (AVX512, AVX2)] == [b"avx512", b"avx2"]


@on_x86
@pytest.mark.parametrize("feature", ["AVX512VNNI", "AVX512BW"])
def test_a_processor_with_only_a_part_of_avx512_uses_the_next_best(monkeypatch, afresh, feature):
    monkeypatch.setitem(np._core._multiarray_umath.__cpu_features__, feature, False)
    assert library.own_kernels().description == next(name for name in USABLE_KERNELS if name not in ("avx512", "amx"))
    monkeypatch.setenv("VLM_KERNELS", "avx512")
    with pytest.raises(InputError, match=r"is avx512, but this processor lacks AVX512\w+\. Unset it"):
        library.own_kernels()


@on_x86
def test_a_system_that_refuses_amx_gets_the_next_best(monkeypatch, afresh):
    monkeypatch.setattr(processor, "enable_amx", lambda: False)
    assert library.own_kernels().description == next(name for name in USABLE_KERNELS if name != "amx")


def test_the_setting(tmp_path, run_vlm, monkeypatch):
    path = tiny_gguf(tmp_path / "model.gguf")
    shown = run_vlm("inspect", path, "--json", env={"VLM_KERNELS": "portable", "VLM_HOME": tmp_path})
    assert json.loads(shown.stdout)["kernels"] == "portable, as VLM_KERNELS asks for them"
    assert library.own_kernels().description == USABLE_KERNELS[0]
    monkeypatch.setenv("VLM_KERNELS", USABLE_KERNELS[-1])
    assert library.own_kernels().description == USABLE_KERNELS[-1]
    monkeypatch.setenv("VLM_KERNELS", "fast")
    with pytest.raises(InputError, match=r"auto, (avx2, avxvnni, avx512, amx|neon, dotprod, i8mm) or portable"):
        library.own_kernels()


def test_only_the_newest_machine_code_is_kept(own_home, afresh, monkeypatch, unchecked):
    for age in range(8):
        (folder := own_home / "cache" / f"kernels-avx2-{age}").mkdir(parents=True)
        os.utime(folder, (age, age))
    monkeypatch.setattr(library, "_generate", lambda _: b"code")
    library._machine_code(AVX2)
    kept = {path.name.rpartition("-")[2] for path in own_home.glob("cache/kernels-*")}
    assert len(kept) == 6 and kept > set("34567")
