"""Whether this machine can use the kernels, and their machine code, which is generated once and kept."""

import ctypes
import os
import platform
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path

from vlm_pipeline.errors import InputError, VlmError
from vlm_pipeline.gguf_format import blocks
from vlm_pipeline.kernels.jit.instruction_sets import AVX2, INSTRUCTION_SETS, InstructionSet
from vlm_pipeline.kernels.jit.loader import load_code
from vlm_pipeline.kernels.jit.operators import operator_library
from vlm_pipeline.kernels.operators import OPERATORS
from vlm_pipeline.storage.cache import derived, digest
from vlm_pipeline.storage.paths import vlm_home

SETTING = "VLM_KERNELS"
CODE = "kernels.bin"
KEPT_VERSIONS = 4


@dataclass(frozen=True)
class Kernels:
    library: str | None  # to register with a session
    name: str
    reason: str = ""  # for doing without a library

    @property
    def has_vnni(self) -> bool:
        return self.library is not None and INSTRUCTION_SETS[self.name].has_vnni

    @property
    def description(self) -> str:
        return f"{self.name}, as {self.reason}" if self.reason else self.name


def own_kernels() -> Kernels:
    """Without a library, ONNX Runtime's own operators do the work, and the description says why."""
    choice = os.environ.get(SETTING) or "auto"
    if choice == "portable":
        return _portable(f"{SETTING} asks for them")
    if choice == "auto":
        return _load(next((each for each in reversed(INSTRUCTION_SETS.values()) if not _lacking(each)), AVX2))
    if choice not in INSTRUCTION_SETS:
        names = ", ".join(INSTRUCTION_SETS)
        raise InputError(f"{SETTING} is {choice!r}. Set it to auto, {names} or portable, or unset it.")
    if not (kernels := _load(INSTRUCTION_SETS[choice])).library:
        raise InputError(f"{SETTING} is {choice}, but {kernels.reason}. Unset it.")
    return kernels


def domain() -> str:
    """The operators' namespace. Weights packed for other code would crash this code, so they must not find it."""
    return f"vlm.{source_digest()}"


@cache
def source_digest() -> str:
    paths = [Path(blocks.__file__), *sorted(Path(__file__).parent.rglob("*.py"))]
    return digest(*(path.read_bytes() for path in paths))


@cache
def _load(instructions: InstructionSet) -> Kernels:
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return _portable("vlm's own are for Linux on x86-64")
    if missing := _lacking(instructions):
        return _portable(f"this processor lacks {missing[0]}")
    code = _machine_code(instructions)
    try:
        return Kernels(operator_library(code, domain(), OPERATORS), instructions.name)
    except OSError as error:
        return _portable(f"this system does not load generated code ({error})")


def _lacking(instructions: InstructionSet) -> list[str]:
    # NumPy has asked the processor itself, whereas /proc/cpuinfo describes an emulator's host.
    features = import_module("numpy._core._multiarray_umath").__cpu_features__ if sys.platform == "linux" else {}
    is_present = features | {"AVXVNNI": features.get("AVX2") and _has_avx_vnni()}
    return [name for name in instructions.cpu_features if not is_present.get(name)]


@cache
def _has_avx_vnni() -> bool:
    """NumPy does not ask. The code is: push rbx; mov eax, 7; mov ecx, 1; cpuid; pop rbx; ret."""
    try:
        leaf = ctypes.CFUNCTYPE(ctypes.c_uint32)(load_code(bytes.fromhex("53 b807000000 b901000000 0fa2 5b c3")))
    except OSError:
        return False
    return bool(leaf() & 1 << 4)


def _portable(reason: str) -> Kernels:
    return Kernels(None, "portable", reason)


def _machine_code(instructions: InstructionSet) -> bytes:
    def build(folder: Path) -> None:
        (folder / CODE).write_bytes(_generate(instructions))
        for outdated in sorted(folder.parent.glob("kernels-*"), key=os.path.getmtime)[: 1 - KEPT_VERSIONS]:
            shutil.rmtree(outdated, ignore_errors=True)

    # Named by its source, so that two versions of vlm can share a store.
    folder = vlm_home() / "cache" / f"kernels-{instructions.name}-{source_digest()}"
    try:
        return (derived(folder, source_digest(), build) / CODE).read_bytes()
    except VlmError:  # a store that is read-only still has its compiled models
        return _generate(instructions)


def _generate(instructions: InstructionSet) -> bytes:
    """In another process, because LLVM would hold 100 MB of this one for good."""
    command = [sys.executable, "-P", "-m", f"{__package__}.generate", instructions.name]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=environment, check=False)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise VlmError(
            f"Cannot generate vlm's kernels: {cause}. "
            f"Run `pip install --upgrade llvmlite`, or set {SETTING}=portable to use slower ones."
        )
    return bytes.fromhex(done.stdout.split()[-1].decode())  # a start-up hook may have printed before it
