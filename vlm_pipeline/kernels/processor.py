"""Which instruction sets this processor has."""

import ctypes
import platform
import sys
from functools import cache
from importlib import import_module

from vlm_pipeline.kernels.jit.instruction_sets import INSTRUCTION_SETS, InstructionSet
from vlm_pipeline.kernels.jit.loader import load_code
from vlm_pipeline.runtime.cores import sysctl

AT_HWCAP2, HWCAP2_I8MM = 26, 1 << 13
SYS_ARCH_PRCTL, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA = 158, 0x1023, 18


def candidates() -> list[InstructionSet]:
    """Those for this kind of processor, slowest first."""
    machine = platform.machine().lower()
    is_arm = machine in ("aarch64", "arm64") and sys.platform != "win32"
    is_known = (is_arm or machine in ("x86_64", "amd64")) and sys.maxsize > 1 << 32
    return [each for each in INSTRUCTION_SETS.values() if is_known and each.is_arm == is_arm]


def lacking(instructions: InstructionSet) -> list[str]:
    # NumPy has asked the processor itself, whereas /proc/cpuinfo describes an emulator's host.
    features = import_module("numpy._core._multiarray_umath").__cpu_features__
    is_present = features | {
        "AVXVNNI": features.get("AVX2") and _has_avx_vnni(),
        "AMX": instructions.has_amx and features.get("AVX512F") and enable_amx(),
        "I8MM": features.get("ASIMD") and _has_i8mm(),
    }
    return [name for name in instructions.cpu_features if not is_present.get(name)]


@cache
def enable_amx() -> bool:
    """Ask Linux for AMX's registers, without which their first use ends the process. Return whether it gave them."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return False
    request = map(ctypes.c_long, (SYS_ARCH_PRCTL, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA))
    return bool(ctypes.CDLL(None).syscall(*request) == 0)


@cache
def _has_avx_vnni() -> bool:
    """The code is: push rbx; mov eax, 7; mov ecx, 1; cpuid; pop rbx; ret."""
    try:
        leaf = ctypes.CFUNCTYPE(ctypes.c_uint32)(load_code(bytes.fromhex("53 b807000000 b901000000 0fa2 5b c3")))
    except OSError:
        return False
    return bool(leaf() & 1 << 4)


@cache
def _has_i8mm() -> bool:
    if sys.platform == "darwin":
        return sysctl("hw.optional.arm.FEAT_I8MM") == "1"
    else:
        return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(AT_HWCAP2)) & HWCAP2_I8MM)
