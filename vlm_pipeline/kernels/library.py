"""Whether this machine can use the kernels, and their machine code, which is generated once and kept."""

import os
import platform
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import onnxruntime

from vlm_pipeline.errors import InputError, VlmError, notify
from vlm_pipeline.gguf_format import blocks
from vlm_pipeline.kernels.jit.instruction_sets import INSTRUCTION_SETS, InstructionSet
from vlm_pipeline.kernels.jit.operators import operator_library
from vlm_pipeline.kernels.operators import OPERATORS
from vlm_pipeline.kernels.processor import candidates, lacking
from vlm_pipeline.runtime.sessions import OperatorLibrary
from vlm_pipeline.storage.cache import derived, digest, discard_oldest
from vlm_pipeline.storage.paths import vlm_home

SETTING = "VLM_KERNELS"
CODE = "kernels.bin"
KEPT_VERSIONS = 6
MAX_ERROR = 0.03  # 8-bit attention has half of it


class _KernelError(Exception):
    """Why there is no machine code to use."""


@dataclass(frozen=True)
class Kernels:
    library: OperatorLibrary | None
    name: str
    reason: str = ""  # for doing without a library
    has_failed: bool = False  # though this processor should have had one

    @property
    def saturates(self) -> bool:
        return INSTRUCTION_SETS[self.name].saturates

    @property
    def description(self) -> str:
        return f"{self.name}, as {self.reason}" if self.reason else self.name


def own_kernels() -> Kernels:
    """Without a library, ONNX Runtime's own operators do the work, and the description says why."""
    choice, known = os.environ.get(SETTING) or "auto", {each.name: each for each in candidates()}
    if choice == "portable":
        return _portable(f"{SETTING} asks for them")
    if choice == "auto":
        if not known:
            return _portable(f"vlm has none for {platform.machine()} on {platform.system()}")
        kernels = _load(next((each for each in reversed(known.values()) if not lacking(each)), candidates()[0]))
        if kernels.has_failed:
            _warn_once(kernels.reason)
        return kernels
    if choice not in known:
        raise InputError(f"{SETTING} is {choice!r}. Set it to {', '.join(['auto', *known])} or portable, or unset it.")
    if not (kernels := _load(known[choice])).library:
        raise InputError(f"{SETTING} is {choice}, but {kernels.reason}. Unset it.")
    return kernels


def measure_error(kernels: Kernels) -> float:
    """The start-up check, run again. Raises if they fail it."""
    try:
        return _check(_machine_code(INSTRUCTION_SETS[kernels.name]))
    except _KernelError as error:
        raise VlmError(f"The {kernels.name} kernels are not usable, as {error}. Set {SETTING}=portable.") from error


def domain() -> str:
    """The operators' namespace. Weights packed for other code would crash this code, so they must not find it."""
    return f"vlm.{source_digest()}"


@cache
def source_digest() -> str:
    paths = [Path(blocks.__file__), *sorted(Path(__file__).parent.rglob("*.py"))]
    return digest(*(path.read_bytes() for path in paths))


@cache
def _load(instructions: InstructionSet) -> Kernels:
    if missing := lacking(instructions):
        return _portable(f"this processor lacks {missing[0]}")
    try:
        return Kernels(operator_library(_machine_code(instructions), domain(), OPERATORS), instructions.name)
    except _KernelError as error:
        return Kernels(None, "portable", str(error), has_failed=True)
    except OSError as error:
        return Kernels(None, "portable", f"this system does not load generated code ({error})", has_failed=True)


def _portable(reason: str) -> Kernels:
    return Kernels(None, "portable", reason)


@cache
def _warn_once(reason: str) -> None:
    notify(f"Using the slower portable kernels, as {reason}. Set {SETTING}=portable to go on without this note.")


def _machine_code(instructions: InstructionSet) -> bytes:
    """Only code that has passed its check with this runtime is kept."""

    def checked() -> bytes:
        _check(code := _generate(instructions))
        return code

    def build(folder: Path) -> None:
        (folder / CODE).write_bytes(checked())
        discard_oldest(folder.parent, "kernels-*", KEPT_VERSIONS - 1)

    # Named by all that it depends on, so that versions of vlm and systems can share a store.
    key = digest(source_digest(), sys.platform, onnxruntime.__version__)
    with suppress(VlmError):  # a store that is read-only still has its compiled models
        return (derived(vlm_home() / "cache" / f"kernels-{instructions.name}-{key}", key, build) / CODE).read_bytes()
    return checked()


def _generate(instructions: InstructionSet) -> bytes:
    """In another process, because LLVM would hold 100 MB of this one for good."""
    return bytes.fromhex(_run("generate", "llvmlite could not make vlm's own", instructions.name))


def _check(code: bytes) -> float:
    """In another process, which wrong code may crash."""
    if not (error := float(_run("check", "vlm's own failed their check", given=code))) <= MAX_ERROR:
        raise _KernelError(f"vlm's own failed their check (a relative error of {error:.2g})")
    return error


def _run(program: str, failure: str, *arguments: str, given: bytes = b"") -> str:
    command = [sys.executable, "-P", "-m", f"{__package__}.{program}", *arguments]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    done = subprocess.run(command, input=given, capture_output=True, env=environment, check=False)
    if done.returncode or not done.stdout.split():
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise _KernelError(f"{failure} ({cause})")
    return done.stdout.split()[-1].decode()  # a start-up hook may have printed before it
